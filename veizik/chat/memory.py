"""Restores and saves the state of a chat's own engine. A server does that for one that it lends."""

from contextlib import suppress

from veizik.engine.progress import Progress
from veizik.engine.saved_prompts import (
    SavedPrompts,
    Unsaved,
    restore_requests,
    usefulness,
    worth_searching,
)
from veizik.engine.server import Server
from veizik_base.errors import VeizikError
from veizik_base.platform.accounts import account_id


class Memory:
    """Raises nothing, since any failure only means that a prompt is read again."""

    def __init__(self, server: Server) -> None:
        self._server, self._disk = server, SavedPrompts(server)
        self._caller = f"account {account_id()}"  # as a server names it, so both find the files
        self._file = server.socket.with_name("chat.slot")
        self._text, self._unsaved, self._answer = b"", Unsaved(), Progress()

    def restore(self, text: bytes, answer: Progress) -> None:
        """Make the engine ready for a prompt, whose answer `answer` will follow."""
        self._unsaved.add(self._answer)
        held = usefulness(self._text, text)
        saved = worth_searching(text, held) and self._disk.closest(self._caller, text, held)
        self._text, self._answer = text, answer
        with suppress(VeizikError):
            if saved and self._disk.copy_out(self._caller, saved, self._file):
                self._unsaved = Unsaved()
                for request in restore_requests(self._server, 0, self._file):
                    self._server.call(*request)
        self._file.unlink(missing_ok=True)

    def save(self, *, soon: bool = False) -> None:
        server = self._server
        self._unsaved.add(self._answer)
        self._answer = Progress()
        with suppress(VeizikError, OSError):
            # After Ctrl-C the engine may be busy for seconds, and the user is not made to wait.
            due = self._unsaved.worth_saving(soon=soon)
            if due and not server.frozen and not server.call("/slots")[0]["is_processing"]:
                self._unsaved = Unsaved()
                server.call("/slots/0?action=save", {"filename": self._file.name})
                self._disk.save(self._caller, self._text, self._file.open("rb"))
        self._file.unlink(missing_ok=True)
