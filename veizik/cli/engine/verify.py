"""The `verify` command."""

from dataclasses import asdict

from veizik.cli import console
from veizik.cli.shared.system import SystemFlag, site_to_read
from veizik.tools.doctor.verify import verify_all


def verify(system: SystemFlag = False, as_json: console.JsonFlag = False) -> None:
    """Check the engine and all weights by SHA-256, and list every problem.

    Example: `veizik verify`
    """
    result = verify_all(site_to_read(system), console.REPORTER)
    installed, damage, faults = result.installed, result.engine_error, result.faults
    if as_json:
        engine = {"path": installed.path, "ok": not damage, "problem": damage and damage.message}
        weights = [asdict(finding) for finding in result.weights]
        console.say_json({"ok": not (damage or faults), "engine": engine, "weights": weights})
    else:
        if not damage:
            files = result.engine_files
            console.say(f"engine {installed.pack.version}: all {files} files are as signed")
        for key in dict.fromkeys(finding.model for finding in result.weights):
            if not any(fault.model == key for fault in faults):
                console.say(f"{key}: all weights are as pinned")
    result.raise_if_failed()
