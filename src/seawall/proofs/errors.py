"""The prover's one error."""


class UnprovableError(Exception):
    """No proof about this model can be trusted. The message names the cause, as a clause: "it draws random numbers"."""


def first_line(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line[:200]}"
