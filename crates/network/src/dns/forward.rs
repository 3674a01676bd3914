//! Asks the host's resolvers about every name that is not the cluster's, and remembers their answers briefly.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use simple_dns::{Packet, PacketFlag, RCODE, ResourceRecord, TYPE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};

const PATIENCE: Duration = Duration::from_secs(2);
const LONGEST_MEMORY: u32 = 30;
const MOST_REMEMBERED: usize = 4096;
const LARGEST_REMEMBERED: usize = 1232;
const LARGEST_DATAGRAM: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Transport {
    Udp,
    Tcp,
}

struct Remembered {
    reply: Vec<u8>,
    since: Instant,
    seconds: u32,
}

pub struct Forwarder {
    own_address: Ipv4Addr,
    /// By the query's bytes after its ID, so that its flags and options count too.
    cache: Mutex<HashMap<(Transport, Vec<u8>), Remembered>>,
}

pub async fn read_framed(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

pub async fn write_framed(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}

fn name_servers(resolv_conf: &str) -> impl Iterator<Item = IpAddr> {
    resolv_conf.lines().filter_map(|line| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok())
}

fn records<'a, 'b>(packet: &'a mut Packet<'b>) -> impl Iterator<Item = &'a mut ResourceRecord<'b>> {
    packet.answers.iter_mut().chain(&mut packet.name_servers).chain(&mut packet.additional_records)
}

/// How many seconds a reply may be reused. Only common types are kept, since a reused reply is encoded anew.
fn shelf_life(reply: &[u8]) -> Option<u32> {
    use TYPE::{A, AAAA, CNAME, MX, NS, PTR, SOA, SRV};
    let mut packet = Packet::parse(reply).ok().filter(|_| reply.len() <= LARGEST_REMEMBERED)?;
    let is_whole =
        matches!(packet.rcode(), RCODE::NoError | RCODE::NameError) && !packet.has_flags(PacketFlag::TRUNCATION);
    let life = |record: &mut ResourceRecord| match record.rdata.type_code() {
        A | AAAA | CNAME | MX | NS | PTR | SOA | SRV => record.ttl.min(LONGEST_MEMORY),
        _ => 0,
    };
    records(&mut packet).map(life).min().filter(|&seconds| is_whole && seconds > 0)
}

impl Forwarder {
    pub fn new(own_address: Ipv4Addr) -> Self {
        Self { own_address, cache: Mutex::default() }
    }

    pub fn recall(&self, query: &[u8], transport: Transport) -> Option<Vec<u8>> {
        let (id, question) = query.split_first_chunk()?;
        let cache = self.cache.lock();
        let found = cache.get(&(transport, question.to_vec()))?;
        let age = u32::try_from(found.since.elapsed().as_secs()).ok().filter(|&age| age < found.seconds)?;
        let mut packet = Packet::parse(&found.reply).ok()?;
        packet.set_id(u16::from_be_bytes(*id));
        records(&mut packet).for_each(|record| record.ttl = record.ttl.saturating_sub(age));
        packet.build_bytes_vec_compressed().ok().filter(|reply| reply.len() <= found.reply.len().max(512))
    }

    pub async fn ask(&self, query: &[u8], transport: Transport) -> Option<Vec<u8>> {
        let (id, question) = query.split_first_chunk::<2>()?;
        let mut secret = [0; 2];
        rustix::rand::getrandom(&mut secret, rustix::rand::GetRandomFlags::empty()).ok()?;
        let disguised = [&secret, question].concat();
        // Read each time: a laptop's resolvers change with its network.
        let settings = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
        let mut refusal = None;
        for server in name_servers(&settings).filter(|&server| server != self.own_address) {
            let exchange = exchange(SocketAddr::new(server, 53), &disguised, transport);
            let Ok(Ok(mut reply)) = tokio::time::timeout(PATIENCE, exchange).await else { continue };
            *reply.first_chunk_mut()? = *id;
            if matches!(simple_dns::header_buffer::rcode(&reply), Ok(RCODE::ServerFailure | RCODE::Refused)) {
                refusal = Some(reply);
                continue;
            }
            if let Some(seconds) = shelf_life(&reply).filter(|_| query.len() <= 512) {
                let mut cache = self.cache.lock();
                if cache.len() >= MOST_REMEMBERED {
                    cache.retain(|_, _| fastrand::bool());
                }
                cache.insert(
                    (transport, question.into()),
                    Remembered { reply: reply.clone(), since: Instant::now(), seconds },
                );
            }
            return Some(reply);
        }
        refusal
    }
}

async fn exchange(server: SocketAddr, query: &[u8], transport: Transport) -> io::Result<Vec<u8>> {
    if transport == Transport::Tcp {
        let mut stream = TcpStream::connect(server).await?;
        write_framed(&mut stream, query).await?;
        return read_framed(&mut stream).await;
    }
    // A new socket has a new random port, which with the random ID is what keeps forged replies out.
    let any: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(query).await?;
    let mut buffer = vec![0; LARGEST_DATAGRAM];
    loop {
        let size = socket.recv(&mut buffer).await?;
        if buffer[..size].get(..2) == query.get(..2) {
            return Ok(buffer[..size].into());
        }
    }
}
