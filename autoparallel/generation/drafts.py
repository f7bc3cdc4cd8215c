"""Guesses the next tokens of a sequence from an earlier occurrence of its last few tokens."""

_NGRAM_LENGTH = 3
_MIN_DRAFT_LENGTH, _MAX_DRAFT_LENGTH = 2, 16


class DraftProposer:
    """Follows `token_ids` as it grows. Drafts get longer while they match, since a rejected token wastes compute."""

    def __init__(self, token_ids: list[int]) -> None:
        self._token_ids = token_ids
        self._continuations: dict[tuple[int, ...], int] = {}  # n-gram -> the index after its latest occurrence
        self._indexed_length = _NGRAM_LENGTH
        self._draft_length = _MIN_DRAFT_LENGTH

    def propose(self, max_length: int) -> list[int]:
        token_ids = self._token_ids
        for index in range(self._indexed_length, len(token_ids)):
            self._continuations[tuple(token_ids[index - _NGRAM_LENGTH : index])] = index
            self._indexed_length = index + 1
        start = self._continuations.get(tuple(token_ids[-_NGRAM_LENGTH:]))
        return [] if start is None else token_ids[start : start + min(self._draft_length, max_length)]

    def record_result(self, match_count: int) -> None:
        """Adapt the length to the number of tokens of the last draft that the model has confirmed."""
        self._draft_length = min(max(2 * match_count, _MIN_DRAFT_LENGTH), _MAX_DRAFT_LENGTH)
