"""Run as `python -m testproject.manage`."""

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    execute_from_command_line()
