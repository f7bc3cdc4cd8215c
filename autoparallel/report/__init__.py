"""Reports on a plan: the summary, `explain`, and the HTML page."""

from autoparallel.report.summary import Summary, list_replicated_ops, summarize

__all__ = ["Summary", "list_replicated_ops", "summarize"]
