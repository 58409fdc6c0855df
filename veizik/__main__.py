import sys
from typing import NoReturn


def main() -> NoReturn:
    if sys.argv[1:2] == ["chat"]:
        from veizik.cli.standby import ask

        if (code := ask(sys.argv[2:])) is not None:
            sys.exit(code)
    from veizik.cli import main as command_line

    if __name__ == "__main__":  # as a client's launcher runs it
        from veizik.site.installed_client import hold_client

        hold_client()
    command_line.main()


if __name__ == "__main__":
    main()
