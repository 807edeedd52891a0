"""Verbs on top of harness.rpc: the constants of <infiniband/verbs.h>, and ready-made objects."""

import fcntl
import mmap
import os
from functools import cached_property
from typing import Any

from .process import wait_until
from .rpc import Connection, EventSocket

PAGE = mmap.PAGESIZE
IOVA = 0x7000_0000_0000
SIZE_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW


class Access:
    LOCAL_WRITE, REMOTE_WRITE, REMOTE_READ, REMOTE_ATOMIC, MW_BIND = (1 << n for n in range(5))
    REMOTE = REMOTE_WRITE | REMOTE_READ | REMOTE_ATOMIC
    ALL = LOCAL_WRITE | REMOTE | MW_BIND


class QpType:
    RC, UC, UD, RAW_PACKET, XRC_SEND, XRC_RECV = 2, 3, 4, 8, 9, 10


class QpState:
    RESET, INIT, RTR, RTS, SQD, SQE, ERR = range(7)


class QpMask:
    (STATE, CUR_STATE, EN_SQD_ASYNC_NOTIFY, ACCESS_FLAGS, PKEY_INDEX, PORT, QKEY, AV, PATH_MTU,
     TIMEOUT, RETRY_CNT, RNR_RETRY, RQ_PSN, MAX_QP_RD_ATOMIC, ALT_PATH, MIN_RNR_TIMER, SQ_PSN,
     MAX_DEST_RD_ATOMIC, PATH_MIG_STATE, CAP, DEST_QPN) = (1 << n for n in range(21))


class Opcode:
    (RDMA_WRITE, RDMA_WRITE_WITH_IMM, SEND, SEND_WITH_IMM, RDMA_READ, ATOMIC_CMP_AND_SWP,
     ATOMIC_FETCH_AND_ADD, LOCAL_INV, BIND_MW, SEND_WITH_INV, TSO) = range(11)


class SendFlag:
    FENCE, SIGNALED, SOLICITED, INLINE, IP_CSUM = (1 << n for n in range(5))


class WcStatus:
    SUCCESS, LOC_LEN_ERR, LOC_PROT_ERR, WR_FLUSH_ERR, REM_ACCESS_ERR = 0, 1, 4, 5, 10


def memfd(size: int, seals: int = SIZE_SEALS) -> int:
    descriptor = os.memfd_create("test", os.MFD_ALLOW_SEALING)
    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
    return descriptor


def share_sparse(connection: Connection, size: int) -> int:
    """The handle of a buffer that the test does not map."""
    descriptor = memfd(size)
    try:
        return connection.share_buffer(fd=descriptor).handle
    finally:
        os.close(descriptor)


class Buffer:
    def __init__(self, connection: Connection, size: int = 4 * PAGE) -> None:
        descriptor = memfd(size)
        try:
            self.memory = mmap.mmap(descriptor, size)
            self.handle = connection.share_buffer(fd=descriptor).handle
        finally:
            os.close(descriptor)

    def extent(self, offset: int = 0, length: int | None = None) -> dict[str, int]:
        length = len(self.memory) - offset if length is None else length
        return {"buffer": self.handle, "offset": offset, "length": length}


class Endpoint:
    """An open device. Its `pd`, `buffer`, `mr`, `cq` and `qp` are made when first used."""

    def __init__(self, connection: Connection, device: str = "soft0") -> None:
        self.connection = connection
        self.gid_index = 0 if device == "soft0" else 1
        self.context = connection.open_device(name=device).handle

    @cached_property
    def pd(self) -> int:
        return self.connection.alloc_pd(handle=self.context).handle

    @cached_property
    def buffer(self) -> Buffer:
        return Buffer(self.connection)

    @cached_property
    def mr(self) -> Any:
        """Covers `buffer`, at IOVA."""
        return self.register(self.buffer.extent())

    @cached_property
    def cq(self) -> int:
        return self.connection.create_cq(context=self.context, cqe=64).handle

    @cached_property
    def qp(self) -> Any:
        return self.create_qp()

    def register(self, *extents: dict[str, int], **fields: Any) -> Any:
        defaults = {"pd": self.pd, "iova": IOVA + extents[0]["offset"] % PAGE, "access": Access.ALL}
        return self.connection.reg_mr(extents=extents, **defaults | fields)

    def create_qp(self, **fields: Any) -> Any:
        cap = {"max_send_wr": 16, "max_recv_wr": 16, "max_send_sge": 2, "max_recv_sge": 2,
               "max_inline_data": 64}
        defaults = {"qp_type": QpType.RC, "pd": self.pd, "send_cq": self.cq, "recv_cq": self.cq,
                    "cap": cap}
        return self.connection.create_qp(**defaults | fields)

    def create_one_of_each(self) -> dict[str, int]:
        """Handles by kind. The device must have XRC."""
        connection = self.connection
        channel = connection.create_channel(handle=self.context, fd=EventSocket()).handle
        self.cq = connection.create_cq(context=self.context, cqe=64, channel=channel).handle
        return {
            "context": self.context, "buffer": self.buffer.handle, "pd": self.pd,
            "mr": self.mr.handle, "channel": channel, "cq": self.cq, "qp": self.qp.handle,
            "mw": connection.alloc_mw(pd=self.pd, type=1).handle,
            "xrcd": connection.open_xrcd(context=self.context, create=True).handle,
            "ah": connection.create_ah(pd=self.pd, attr=self.path()).handle,
            "srq": connection.create_srq(pd=self.pd, attr={"max_wr": 8, "max_sge": 1}).handle,
        }

    def path(self, **fields: Any) -> dict[str, Any]:
        """An AhAttr that leads to this device's own port."""
        port = {"context": self.context, "port_num": 1}
        return {"dgid": self.connection.query_gid(index=self.gid_index, **port).gid,
                "dlid": self.connection.query_port(**port).lid, "sgid_index": self.gid_index,
                "is_global": 1, "hop_limit": 1, "port_num": 1, **fields}

    def modify(self, mask: int, state: int, **attr: Any) -> None:
        self.connection.modify_qp(qp=self.qp.handle, attr_mask=QpMask.STATE | mask,
                                  attr={"qp_state": state, **attr})

    def to_init(self) -> None:
        self.modify(QpMask.PKEY_INDEX | QpMask.PORT | QpMask.ACCESS_FLAGS, QpState.INIT,
                    port_num=1, qp_access_flags=Access.REMOTE)

    def to_rtr(self, peer_qp_num: int, max_dest_rd_atomic: int = 1, **path: Any) -> None:
        self.modify(QpMask.AV | QpMask.PATH_MTU | QpMask.DEST_QPN | QpMask.RQ_PSN
                    | QpMask.MAX_DEST_RD_ATOMIC | QpMask.MIN_RNR_TIMER, QpState.RTR,
                    ah_attr=self.path(**path), path_mtu=3, dest_qp_num=peer_qp_num,
                    max_dest_rd_atomic=max_dest_rd_atomic, min_rnr_timer=12)

    def to_rts(self, **attr: int) -> None:
        defaults = {"timeout": 18, "retry_cnt": 7, "rnr_retry": 7, "max_rd_atomic": 1}
        self.modify(QpMask.SQ_PSN | QpMask.TIMEOUT | QpMask.RETRY_CNT | QpMask.RNR_RETRY
                    | QpMask.MAX_QP_RD_ATOMIC, QpState.RTS, **defaults | attr)

    def bring_up(self, peer_qp_num: int, **rts_attr: int) -> None:
        """Takes `qp` from RESET to RTS."""
        self.to_init()
        self.to_rtr(peer_qp_num)
        self.to_rts(**rts_attr)

    def bring_up_ud(self, qkey: int = 0) -> None:
        """Makes `qp` a new UD QP, in RTS."""
        self.qp = self.create_qp(qp_type=QpType.UD)
        self.modify(QpMask.PKEY_INDEX | QpMask.PORT | QpMask.QKEY, QpState.INIT, port_num=1,
                    qkey=qkey)
        self.modify(0, QpState.RTR)
        self.modify(QpMask.SQ_PSN, QpState.RTS)

    def connect(self, peer: "Endpoint") -> None:
        """Brings both ends' `qp` to RTS. An end can be its own peer."""
        self.bring_up(peer.qp.number)
        if peer is not self:
            peer.bring_up(self.qp.number)

    def sge(self, offset: int, length: int) -> dict[str, int]:
        return {"addr": IOVA + offset, "length": length, "lkey": self.mr.lkey}

    def post_recv(self, *sges: dict[str, int], wr_id: int = 0) -> None:
        self.connection.post_recv(queue=self.qp.handle,
                                  requests=[{"wr_id": wr_id, "sg_list": sges}])

    def post_send(self, opcode: int, *sges: dict[str, int], **fields: Any) -> None:
        request = {"opcode": opcode, "sg_list": sges, "send_flags": SendFlag.SIGNALED, **fields}
        self.connection.post_send(qp=self.qp.handle, requests=[request])

    def completion(self) -> Any:
        return wait_until(lambda: self.connection.poll_cq(cq=self.cq, count=1).completions,
                          "a completion")[0]
