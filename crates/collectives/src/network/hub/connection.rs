//! The hub's end of one connection. Nothing here blocks.

use std::{collections::VecDeque, io::Write, net::Shutdown, rc::Rc, time::Duration};

use mio::net::TcpStream;

use crate::network::wire::{Inbox, Nonce, is_pause};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Peer {
    /// It has yet to answer this challenge.
    Unknown(Nonce),
    Slot(usize),
    /// It is sent what is queued, and not listened to.
    Dismissed,
}

pub(super) struct Connection {
    pub(super) socket: TcpStream,
    pub(super) inbox: Inbox,
    pub(super) peer: Peer,
    /// When it was accepted, last heard from, or dismissed.
    pub(super) since: Duration,
    /// Many connections share one frame.
    outbox: VecDeque<Rc<[u8]>>,
    /// How much of the first frame has been sent.
    sent: usize,
}

impl Connection {
    pub(super) fn new(socket: TcpStream, nonce: Nonce, now: Duration) -> Self {
        let (inbox, outbox) = Default::default();
        Self { socket, inbox, peer: Peer::Unknown(nonce), since: now, outbox, sent: 0 }
    }

    pub(super) fn send(&mut self, frame: Rc<[u8]>) {
        self.outbox.push_back(frame);
        self.flush();
    }

    /// The peer closes its end once it has read all. Closing this one first could reset the connection before that.
    pub(super) fn dismiss(&mut self, now: Duration) {
        (self.peer, self.since) = (Peer::Dismissed, now);
        self.flush();
    }

    /// A failure shows when the connection is read, after what the peer had sent before it.
    pub(super) fn flush(&mut self) {
        while let Some(frame) = self.outbox.front() {
            match self.socket.write(&frame[self.sent..]) {
                Ok(len) if self.sent + len < frame.len() => self.sent += len,
                Err(error) if is_pause(&error) => return,
                _ => (_, self.sent) = (self.outbox.pop_front(), 0),
            }
        }
        if self.peer == Peer::Dismissed {
            _ = self.socket.shutdown(Shutdown::Write);
        }
    }
}
