"""Time zones as exports name them."""

import re
from zoneinfo import available_timezones

from bundlerec.errors import UserError

# Hours ahead of UTC.
ABBREVIATIONS = {
    name: hours
    for hours, names in {
        -10: "HST",
        -9: "AKST",
        -8: "PST AKDT",
        -7: "MST PDT",
        -6: "MDT",
        -5: "EST CDT",
        -4: "EDT",
        -3: "ADT BRT ART",
        0: "Z UT UTC GMT WET",
        1: "BST CET MEZ WEST WAT",
        2: "CEST MESZ EET SAST CAT",
        3: "EEST MSK EAT TRT",
        5: "PKT",
        7: "ICT WIB",
        8: "HKT SGT AWST MYT PHT",
        9: "JST KST",
        9.5: "ACST",
        10: "AEST",
        10.5: "ACDT",
        11: "AEDT",
        12: "NZST",
        13: "NZDT",
    }.items()
    for name in names.split()
}
# CST is China's too, and IST India's, Ireland's and Israel's. Its summer time shows which one a file means.
WINTERS = {("CST", "CDT"): -6, ("AST", "ADT"): -4, ("IST", "IDT"): 2, ("IST", "GMT"): 1}
# Splits a time of day from what follows it.
CLOCK_AND_ZONE = r"^(.*?\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AaPp][Mm]\b)?) *(.*)$"


def resolve_zone(zone: str, others: set[str], default: str | None) -> tuple[str, int] | None:
    """A named zone, and the seconds by which the time is ahead of it. None if the text is no zone.

    `others` are the zones of the same column, and `default` is the setting `timezone`.
    """
    name = zone.strip("[]() ")
    if offset := re.match(r"(?:GMT|UTC)? ?([+-])(\d\d?):?(\d\d)?(?!\d)", name, re.IGNORECASE):
        return "UTC", int(f"{offset[1]}1") * (int(offset[2]) * 3600 + int(offset[3] or 0) * 60)
    paired = [hours for (winter, summer), hours in WINTERS.items() if winter == name and summer in others]
    for hours in [ABBREVIATIONS[name.upper()]] if name.upper() in ABBREVIATIONS else paired:
        return "UTC", int(hours * 3600)
    if "/" in name and name in available_timezones():
        return name, 0
    if not (name == "" or re.fullmatch("[A-Z]{2,5}", name)):
        return None
    if name and not default:
        raise UserError(
            f"the time zone {name} is ambiguous or unknown: say which, as in timezone=Asia/Kolkata"
        )
    return default or "UTC", 0
