import inspect
import re

from scripts import api_reference


def test_page_is_current():
    assert api_reference.render_page() == api_reference.PAGE.read_text(), "run scripts/api_reference.py"


def test_every_parameter_is_documented_by_its_function_or_class():
    undocumented = []
    for name, value in api_reference.list_public_objects().items():
        members = api_reference.list_members(value).values() if inspect.isclass(value) else ()
        for function in filter(api_reference.is_called_by_users, [value, *members]):
            text = api_reference.get_docstring(value) + api_reference.get_docstring(function)
            names = (parameter.name for parameter in api_reference.get_parameters(function))
            undocumented += [(name, function.__name__, n) for n in names if not re.search(rf"\b{n}\b", text)]
    assert not undocumented
