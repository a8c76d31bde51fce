"""Notes on the errors that users' code raises."""


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note` sets an attribute, which a frozen class refuses with an error of its own."""
    vars(error).setdefault("__notes__", []).append(note)
