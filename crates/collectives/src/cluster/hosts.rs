//! Telling whether a job's nodes are separate hosts.

use std::net::UdpSocket;

use super::{Cluster, Endpoint};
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
            // These launchers know their nodes, and an address of theirs proves nothing.
            _ if matches!(self.launcher, Launcher::Mpirun | Launcher::Mpiexec | Launcher::Srun) => {
                Hosts::Several
            }
            Some(master) if master.is_loopback() => Hosts::One,
            Some(master) if is_this_host(master) => Hosts::Unknown,
            _ => Hosts::Several,
        }
    }

    /// The same with no program to say how many nodes there are.
    #[cfg(target_os = "linux")]
    pub(crate) fn may_span_hosts(&self) -> bool {
        self.is_invited_to_network() || self.hosts(Shape { nodes: usize::MAX, per_node: 1 }) != Hosts::One
    }
}

/// Only a host's own addresses can be bound. Nothing is sent.
fn is_this_host(master: &Endpoint) -> bool {
    master.resolve().is_ok_and(|addresses| addresses.into_iter().any(|ip| UdpSocket::bind((ip, 0)).is_ok()))
}
