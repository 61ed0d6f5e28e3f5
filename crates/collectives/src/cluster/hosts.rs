//! Telling whether a job's nodes are separate hosts.

use std::net::{IpAddr, ToSocketAddrs, UdpSocket};

use super::Cluster;
use crate::{Launcher, shape::Shape};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Hosts {
    One,
    Several,
    /// Node 0 is this host, but its address is one that other hosts could use too.
    Unknown,
}

impl Cluster {
    pub(crate) fn hosts(&self, shape: Shape) -> Hosts {
        if self.launcher == Launcher::Fulmen || self.nodes.unwrap_or(shape.nodes) == 1 {
            return Hosts::One;
        }
        match &self.master {
            Some(master) if is_loopback(master) => Hosts::One,
            Some(master) if is_this_host(master) => Hosts::Unknown,
            _ => Hosts::Several,
        }
    }
}

/// Does not resolve the name, because a host's public name often resolves to loopback on that host.
fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// Only a host's own addresses can be bound. Nothing is sent.
fn is_this_host(host: &str) -> bool {
    (host, 0)
        .to_socket_addrs()
        .is_ok_and(|mut addresses| addresses.any(|address| UdpSocket::bind(address).is_ok()))
}
