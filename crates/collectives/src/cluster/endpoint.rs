//! Where rank 0 listens for the ranks on other hosts.

use std::{
    fmt, io,
    net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs},
    ops::RangeInclusive,
};

use serde::{Deserialize, Serialize};

/// Where nothing has reserved a port for the job, rank 0 takes the first free one of so many.
const CANDIDATES: u16 = 4;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Endpoint {
    host: String,
    pub(crate) ports: RangeInclusive<u16>,
}

impl Endpoint {
    pub(super) fn new(host: &str, port: u16) -> Self {
        // An IPv6 address is often written as in a URL.
        Self { host: host.trim().trim_matches(['[', ']']).to_owned(), ports: port..=port }
    }

    pub(crate) fn on_any_local_port() -> Self {
        SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()
    }

    /// A few of the ports after this one.
    pub(super) fn on_later_ports(self) -> Self {
        let port = *self.ports.start();
        let first = if port < u16::MAX - CANDIDATES { port + 1 } else { port - CANDIDATES };
        Self { ports: first..=first + (CANDIDATES - 1), ..self }
    }

    /// Does not resolve the name, because a host's public name often resolves to loopback on that host.
    pub(crate) fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
    }

    /// IPv4 first, so that all hosts choose alike.
    pub(crate) fn resolve(&self) -> io::Result<Vec<IpAddr>> {
        let mut addresses = Vec::from_iter((self.host.as_str(), 0).to_socket_addrs()?.map(|it| it.ip()));
        addresses.sort_by_key(IpAddr::is_ipv6);
        Ok(addresses)
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        Self::new(&address.ip().to_string(), address.port())
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.host, self.ports.start(), self.ports.end()) {
            (host, first, last) if first == last => write!(f, "port {first} of {host}"),
            (host, first, last) => write!(f, "ports {first} to {last} of {host}"),
        }
    }
}

/// The first name in a list of SLURM's, such as `gpu[07-09,12],cpu3`.
pub(super) fn first_host(mut list: &str) -> Option<String> {
    let mut host = String::new();
    loop {
        let (text, rest) = list.split_at(list.find(['[', ',']).unwrap_or(list.len()));
        host += text;
        let Some(rest) = rest.strip_prefix('[') else { return Some(host).filter(|host| !host.is_empty()) };
        let (numbers, after) = rest.split_once(']')?;
        host += numbers.split([',', '-']).next().filter(|first| first.parse::<u64>().is_ok())?;
        list = after;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_of_slurms_nodes_is_found() {
        for (list, first) in [
            ("node", Some("node")),
            ("a-1,a-2", Some("a-1")),
            ("gpu[07-09,12],cpu3", Some("gpu07")),
            ("cpu3,gpu[07-09]", Some("cpu3")),
            ("rack[2,4]-n[001-128].ib", Some("rack2-n001.ib")),
            ("gpu[07", None),
            ("gpu[]", None),
            (",", None),
        ] {
            assert_eq!(first_host(list).as_deref(), first, "{list}");
        }
    }

    #[test]
    fn later_ports_never_include_the_first() {
        for port in [1, 29500, 65530, 65531, 65535] {
            let ports = Endpoint::new("host", port).on_later_ports().ports;
            assert!(ports.len() == 4 && !ports.contains(&port), "{port}");
        }
    }
}
