"""Frames in TLS records on a socket."""

from identity.tls import Session, TlsError
from proxy.frames import Decoder, Frame, TunnelError
from proxy.sockets import Socket

_READ_SIZE = 1 << 17


class FrameStream:
    def __init__(self, wire: Socket, session: Session) -> None:
        self._wire = wire
        self._session = session
        self._decoder = Decoder()
        self._unsent = bytearray()

    def queue(self, frame: Frame) -> None:
        try:
            self._session.write(frame.encode())
        except TlsError as error:
            raise TunnelError(str(error)) from None
        self._unsent += self._session.outgoing()

    async def flush(self) -> None:
        try:
            await self._wire.send(self._unsent)
        except OSError as error:
            raise TunnelError(error.strerror) from None

    async def receive(self) -> Frame:
        try:
            while (frame := self._decoder.next()) is None:
                if plaintext := self._session.read():
                    self._decoder.feed(plaintext)
                elif ciphertext := await self._wire.receive(_READ_SIZE):
                    self._session.feed(ciphertext)
                else:
                    raise TunnelError("the peer closed the tunnel")
        except (OSError, TlsError) as error:
            raise TunnelError(str(error)) from None
        return frame
