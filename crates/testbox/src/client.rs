use std::io::{Read, Write};
use std::net::{TcpStream, ToSocketAddrs, UdpSocket};
use std::time::Duration;

use crate::Outcome;

/// Shorter than TCP's first retry, so a dropped first packet shows.
const CONNECT_LIMIT: Duration = Duration::from_millis(900);
const REPLY_LIMIT: Duration = Duration::from_secs(10);

pub fn connect(address: &str) -> Outcome<TcpStream> {
    Ok(TcpStream::connect_timeout(&address.to_socket_addrs()?.next().ok_or("no address")?, CONNECT_LIMIT)?)
}

/// The body at `HOST:PORT[/PATH]`, if the status is 200.
pub fn get(url: &str, headers: &[&str]) -> Outcome<String> {
    let (host, path) = url.split_once('/').unwrap_or((url, ""));
    let mut stream = connect(host)?;
    stream.set_read_timeout(Some(REPLY_LIMIT))?;
    let mut lines = vec![format!("GET /{path} HTTP/1.1"), "Connection: close".into()];
    lines.extend(headers.iter().map(|&header| header.into()));
    if !headers.iter().any(|header| header.starts_with("Host:")) {
        lines.push(format!("Host: {host}"));
    }
    stream.write_all((lines.join("\r\n") + "\r\n\r\n").as_bytes())?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply)?;
    match reply.split_once("\r\n\r\n") {
        Some((head, body)) if head.starts_with("HTTP/1.1 200") => Ok(body.into()),
        _ => Err(format!("unexpected reply: {reply}").into()),
    }
}

/// Prints a line for each of so many requests, each on a new connection.
pub fn poll(url: &str, times: u32) {
    for _ in 0..times {
        println!("{}", get(url, &[]).unwrap_or_else(|error| format!("error: {error}")).trim_end());
    }
}

pub fn udp(address: &str, source_port: u16) -> Outcome<String> {
    let socket = UdpSocket::bind(("0.0.0.0", source_port))?;
    socket.set_read_timeout(Some(CONNECT_LIMIT))?;
    socket.connect(address)?;
    socket.send(b"?")?;
    let mut reply = [0; 512];
    let size = socket.recv(&mut reply)?;
    Ok(String::from_utf8(reply[..size].into())?)
}
