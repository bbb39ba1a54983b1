"""Runs Helm on the chart."""

import subprocess
from pathlib import Path

import yaml

CHART = Path(__file__).parents[2] / "deploy/helm/kvtier"
TEST_VALUES = Path(__file__).with_name("values.yaml")
EVERY_VALUE = Path(__file__).with_name("every-value.yaml").read_text()


class Refused(Exception):
    pass


def run(*command, stdin=""):
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise Refused(done.stdout + done.stderr)
    return done.stdout


def helm(*arguments, values=""):
    """`values` is YAML as a user would type it. It overrides TEST_VALUES."""
    return run("helm", *arguments, "-f", TEST_VALUES, "-f", "-", stdin=values)


def render(values="", *flags, release="kvtier"):
    """The chart's objects by kind."""
    text = helm("template", release, CHART, *flags, values=values)
    return {item["kind"]: item for item in yaml.safe_load_all(text) if item}
