"""Storage nodes with CMS's attributes, so that recalls and pins run on their default settings."""

from functools import cache

PB = 10**15
US_TAPE, TAPE, SPARE_TAPE = "T1_US_Far_Tape", "T1_DE_Near_Tape", "T1_RU_JINR_Tape"
US_DISK, DISK, SECOND_DISK, SMALL_DISK = "T2_US_Far", "T2_DE_Near", "T2_IT_Second", "T2_DE_Small"
_DISKS = {
    US_DISK: (2 * PB, {}),
    DISK: (2 * PB, {"keep_miniaod": True}),
    SECOND_DISK: (2 * PB, {"keep_miniaod": True}),
    SMALL_DISK: (PB, {}),
    "T2_DE_Near_Test": (2 * PB, {"cms_type": "test"}),
    "T2_PL_Swierk": (2 * PB, {}),
    "T2_RU_Fragile": (2 * PB, {}),
    "T3_DE_Tier": (2 * PB, {}),
}
READERS = [(node, node) for node in _DISKS]
"""For the stand-in of CRIC."""


@cache
def lay_out(root):
    for node, (size, more) in _DISKS.items():
        root.add_node(node, tier=node[1], country=node[3:5], dm_weight=1, **more)
        root.call("PUT", f"rses/{node}/usage", {"source": "static", "used": size, "free": 0})
    for disk in (US_DISK, DISK, SECOND_DISK, SMALL_DISK):
        root.set_quota("crab_input", disk, PB)
    for tape in (US_TAPE, TAPE, SPARE_TAPE):
        root.add_node(tape)
    for source, disk in ((US_TAPE, US_DISK), (TAPE, DISK), (TAPE, SECOND_DISK), (SMALL_DISK, DISK)):
        root.connect(source, disk)
