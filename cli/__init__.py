"""The command line."""


def main() -> None:
    from llmctl.cli.app import main

    main()
