"""`distillgate COMMAND`. Unlike `python -m`, it ignores a `workflows/` or `oracle/` in the working directory."""

import argparse
import pkgutil
import runpy
import sys

import workflows


def main() -> None:
    modules = (module for module in pkgutil.iter_modules(workflows.__path__) if not module.ispkg)
    commands = {module.name: f"workflows.{module.name}" for module in modules if module.name != "__main__"}
    commands["oracle"] = "oracle"
    parser = argparse.ArgumentParser(
        prog="distillgate",
        description="Distil a video model into a few-step student, and judge it. Each command has its own --help.",
        epilog="Example: distillgate e2e +recipe=kandinsky5 scale=mini",
    )
    parser.add_argument("command", choices=commands)
    command = parser.parse_args(sys.argv[1:2]).command
    sys.argv[:2] = [f"distillgate {command}"]
    runpy.run_module(commands[command], run_name="__main__")


if __name__ == "__main__":
    main()
