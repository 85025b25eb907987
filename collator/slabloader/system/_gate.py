"""The signal gate, on the native path only. It is slabwatch's, because a process can have just one."""

from slabwatch._gate import gate

__all__ = ["gate"]
