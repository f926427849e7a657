"""Run ASAM's OpenDRIVE checker, and print its findings as JSON. Runs on an older Python, without laneweave.

The arguments are paths of OpenDRIVE files. The output has one list of findings for each.
"""

import json
import logging
import sys

from qc_baselib import Configuration, Result, StatusType
from qc_opendrive import constants
from qc_opendrive.main import run_checks


def check_file(path):
    configuration = Configuration()
    configuration.set_config_param("InputFile", path)
    result = Result()
    result.register_checker_bundle(description="", name=constants.BUNDLE_NAME, version=constants.BUNDLE_VERSION)
    run_checks(configuration, result)
    findings = []
    for checker in result.get_checker_results(constants.BUNDLE_NAME):
        # A rule of OpenDRIVE 1.8 is skipped, but none may crash.
        if checker.status == StatusType.ERROR:
            findings.append(f"{checker.checker_id}: {checker.summary}")
        for issue in checker.issues:
            xpaths = [xml.xpath for location in issue.locations for xml in location.xml_location]
            details = [location.description for location in issue.locations]
            findings.append(f"{checker.checker_id}: {issue.description} {xpaths} {details}")
    return findings


logging.disable(logging.CRITICAL)
json.dump([check_file(path) for path in sys.argv[1:]], sys.stdout)
