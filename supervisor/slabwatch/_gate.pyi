from contextlib import AbstractContextManager

gate: AbstractContextManager[None, None]
