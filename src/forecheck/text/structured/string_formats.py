"""The values of a schema's `format` that are enforced, as patterns."""

# RFC 3339.
_LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = rf"(\d{{4}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:([0-5]\d|60)(\.\d+)?([zZ]|[+-]{_CLOCK})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_DURATION = rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)"

# RFC 3986.
_HEX = "[0-9a-fA-F]"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"({_BYTE}\.){{3}}{_BYTE}"
_GROUP = f"{_HEX}{{1,4}}"
_HEADS = ["", *(f"(({_GROUP}:){{0,{count}}}{_GROUP})?" for count in range(7))]
_BEFORE_32_BITS = [f"({_GROUP}:){{6}}", *(f"{_HEADS[i]}::({_GROUP}:){{{5 - i}}}" for i in range(6))]
_IPV6 = f"({'|'.join(_BEFORE_32_BITS)})({_GROUP}:{_GROUP}|{_IPV4})|{_HEADS[6]}::{_GROUP}|{_HEADS[7]}::"


def _uri_character(others: str) -> str:
    return rf"([\w.~!$&'()*+,;={others}-]|%{_HEX}{{2}})"


_HOST = rf"(\[([0-9a-fA-F:.]{{2,45}}|v{_HEX}+\.{_uri_character(':')}+)\]|{_uri_character('')}*)"
_PATH = _uri_character(":@/") + "*"
_AFTER_SCHEME = rf"//({_uri_character(':')}*@)?{_HOST}(:\d*)?(/{_PATH})?|/?({_uri_character(':@')}{_PATH})?"
_QUERY = _uri_character(":@/?") + "*"

# RFC 1123 and RFC 5321.
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"

_BODIES = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": _DURATION,
    "email": rf"{_WORD}(\.{_WORD})*@({_HOSTNAME.replace('{0,61}', '*')}|\[{_IPV4}\])",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:({_AFTER_SCHEME})(\?{_QUERY})?(#{_QUERY})?",
}
FORMATS = {name: f"^({body})$" for name, body in _BODIES.items()}
