"""A connection for the sweeps, which makes a refused request again."""

from harness.rpc import Connection, EventSocket, Refused
from scenario import Disrupted


class RetryingConnection(Connection):
    """A refusal must pass check_refusal(), and the same request must then work."""

    def __init__(self, daemon):
        self.control = daemon.control
        super().__init__(daemon.socket)

    def check_refusal(self, refusal):
        raise NotImplementedError

    def call(self, name, /, **fields):
        try:
            return super().call(name, **fields)
        except Refused as refusal:
            assert self.control.strikes, f"{name} was refused with no fault: {refusal}"
            self.check_refusal(refusal)
            if self.control.persists or refusal.reply.id == 0:
                raise Disrupted(refusal.reason)
        if isinstance(fields.get("fd"), EventSocket):
            fields["fd"] = EventSocket()
        return super().call(name, **fields)
