"""The hardware counters of a node's EFA devices."""

import os
from collections.abc import Mapping

from efalaunch.sim.node.chassis import Chassis
from efalaunch.sim.node.images import release
from efalaunch.sim.node.tree import write_file, write_tree

_PACKET = 8192
_QUIET = ("rx_drops", "rdma_read_wr_err", "rdma_write_wr_err")
#: The driver has had these since 2.17.
_RECENT = (
    "retrans_bytes",
    "retrans_pkts",
    "retrans_timeout_events",
    "unresponsive_remote_events",
    "impaired_remote_conn_events",
)


class Counters:
    """Devices that have carried the same bytes share one folder, which saves most of the writes."""

    def __init__(self, node: Chassis) -> None:
        self._node = node
        self._folders = 0
        #: The cards that share each folder, and the bytes that each has sent and received.
        self._groups: dict[str, tuple[set[int], int]] = {}
        if node.efa_cards:
            self._new_group(set(node.efa_cards), 0)

    def carry(self, traffic: Mapping[int, int]) -> None:
        """Add the bytes that each card sent; it received as many."""
        with self._node.lock:
            for folder, (cards, total) in list(self._groups.items()):
                amounts: dict[int, set[int]] = {}
                for card in cards:
                    amounts.setdefault(traffic.get(card, 0), set()).add(card)
                amount, staying = amounts.popitem()
                self._groups[folder] = (staying, total + amount)
                # Counters only grow, so writing over them never shows a reader an empty file.
                for name, value in self._traffic(total + amount).items() if amount else ():
                    write_file(f"{folder}/1/hw_counters/{name}", f"{value}\n", mode=0)
                for amount, leaving in amounts.items():
                    self._new_group(leaving, total + amount)

    def _traffic(self, total: int) -> dict[str, int]:
        rdma = self._node.hardware.protocol == "RDMA"
        payload = ("rdma_write_bytes",) if rdma else ("send_bytes", "recv_bytes")
        return {
            **dict.fromkeys(("tx_bytes", "rx_bytes", *payload), total),
            **dict.fromkeys(("tx_pkts", "rx_pkts"), total // _PACKET),
        }

    def _new_group(self, cards: set[int], total: int) -> None:
        node = self._node
        self._folders += 1
        folder = node.root / f"sys/devices/efa-ports/{self._folders}"
        recent = _RECENT if release(node.image.efa_driver) >= (2, 17) else ()
        names = ("send_bytes", "recv_bytes", "rdma_read_bytes", "rdma_write_bytes", *_QUIET)
        values = dict.fromkeys((*names, *recent), 0) | self._traffic(total)
        rate = node.hardware.efa_gbps if recent else 100
        write_tree(
            folder / "1",
            {
                "state": "4: ACTIVE\n",
                "phys_state": "5: LinkUp\n",
                "rate": f"{rate:.0f} Gb/sec (4X EDR)\n",
                **{f"hw_counters/{name}": f"{value}\n" for name, value in values.items()},
            },
        )
        for card in cards:
            ports = f"{node.root}/sys/class/infiniband/{node.efa_name(card)}/ports"
            if self._folders > 1:
                os.unlink(ports)  # noqa: PTH108
            os.symlink(folder, ports)  # noqa: PTH211
        self._groups[str(folder)] = (cards, total)
