"""The control endpoint, through which tests change a running simulator."""

from efalaunch.sim.account.errors import RefusalError, require
from efalaunch.sim.account.gateway import HOLD_SECONDS, Gateway, Hold
from efalaunch.sim.account.ledger import ledger
from efalaunch.sim.account.quotas import QUOTAS
from efalaunch.sim.account.strikes import strike_running
from efalaunch.sim.account.wire import Json
from efalaunch.sim.faults import parse_fault

CONTROL_PATH = "/_sim/"


def control(gateway: Gateway, command: str, arguments: Json) -> Json:
    """Carry out `POST /_sim/COMMAND`, whose body is `arguments`."""
    if command == "ledger":
        return ledger(gateway.account) | {"mutations": list(gateway.mutations)}
    if command == "held":
        if hold := gateway.hold:
            hold.reached.wait(min(arguments.get("seconds", 0), HOLD_SECONDS))
        return {"action": hold.action if hold else None}
    with gateway.account.lock:
        _change(gateway, command, arguments)
    gateway.account.flush()
    return {}


def _change(gateway: Gateway, command: str, arguments: Json) -> None:
    account = gateway.account
    if command == "faults":
        added = [parse_fault(text) for text in arguments.get("add", ())]
        account.faults = added if arguments.get("clear") else [*account.faults, *added]
        account.spent_faults -= {fault.kind for fault in added}
        gateway.apply_faults()
        if arguments.get("running"):
            strike_running(account, added, cure=bool(arguments.get("clear")))
    elif command == "deny":
        gateway.denied = list(arguments["actions"])
    elif command == "operator-policy":
        gateway.operator_policy = bool(arguments["enforce"])
    elif command == "quota":
        require(arguments["code"] in QUOTAS, "UnknownQuota", f"No quota {arguments['code']}")
        account.quotas.pop(arguments["code"], None)
        if arguments["value"] is not None:
            account.quotas[arguments["code"]] = float(arguments["value"])
    elif command == "hold":
        if gateway.hold:
            gateway.hold.released.set()
        gateway.hold = Hold(arguments["nth"]) if arguments.get("nth") else None
    else:
        raise RefusalError("UnknownCommand", f"No control command {command[:60]!r}")
