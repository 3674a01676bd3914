//! The server's side of SPDY/3.1, as far as Kubernetes uses it. Its clients do no flow control, so neither does this:
//! a stream whose reader is slow holds up its own connection.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use bytes::{Buf, BufMut, Bytes};
use flate2::{Decompress, FlushDecompress};
use http::HeaderValue;
use skeg_api::{ApiError, ApiResult, Reason};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::mpsc;

use super::{BACKLOG, converse};
use crate::web::{self, CHUNK, Io, Request, Response};

const NAME: &str = "SPDY/3.1";
const PROTOCOL_HEADER: &str = "x-stream-protocol-version";
const CONTROL: u32 = 0x8003_0000;
const SYN_STREAM: u16 = 1;
const SYN_REPLY: u16 = 2;
const RST_STREAM: u16 = 3;
const PING: u16 = 6;
const HEADERS: u16 = 8;
const FIN: u8 = 1;
const REFUSED: u32 = 3;
const CANCEL: u32 = 5;
const LARGEST_HEADERS: usize = 16 << 10;
const MOST_STREAMS: usize = 8192;

/// The protocol's compression dictionary is these words, each after its length, and then the text below.
const WORDS: &str = "options,head,post,put,delete,trace,accept,accept-charset,accept-encoding,accept-language,\
    accept-ranges,age,allow,authorization,cache-control,connection,content-base,content-encoding,content-language,\
    content-length,content-location,content-md5,content-range,content-type,date,etag,expect,expires,from,host,\
    if-match,if-modified-since,if-none-match,if-range,if-unmodified-since,last-modified,location,max-forwards,pragma,\
    proxy-authenticate,proxy-authorization,range,referer,retry-after,server,te,trailer,transfer-encoding,upgrade,\
    user-agent,vary,via,warning,www-authenticate,method,get,status,200 OK,version,HTTP/1.1,url,public,set-cookie,\
    keep-alive,origin";
const TEXT: &str = "100101201202205206300302303304305306307402405406407408409410411412413414415416417502504505\
    203 Non-Authoritative Information204 No Content301 Moved Permanently400 Bad Request401 Unauthorized403 Forbidden\
    404 Not Found500 Internal Server Error501 Not Implemented503 Service UnavailableJan Feb Mar Apr May Jun Jul Aug \
    Sept Oct Nov Dec 00:00:00 Mon, Tue, Wed, Thu, Fri, Sat, Sun, GMTchunked,text/html,image/png,image/jpg,image/gif,\
    application/xml,application/xhtml+xml,text/plain,text/javascript,publicprivatemax-age=gzip,deflate,sdch\
    charset=utf-8charset=iso-8859-1,utf-,*,enq=0.";

fn dictionary() -> Vec<u8> {
    let words = WORDS.split(',').flat_map(|word| (word.len() as u32).to_be_bytes().into_iter().chain(word.bytes()));
    words.chain(TEXT.bytes()).collect()
}

/// Switches to SPDY, with the first protocol on offer that is `supported`.
pub fn accept<Served: Future<Output = ()> + Send>(
    request: &mut Request,
    supported: &[&'static str],
    serve: impl FnOnce(Box<dyn Io>, &'static str) -> Served + Send + 'static,
) -> ApiResult<Response> {
    if !web::upgrade_of(request.headers()).is_some_and(|protocol| protocol.eq_ignore_ascii_case(NAME)) {
        return Err(ApiError::bad_request("Upgrade request required"));
    }
    let chosen = web::tokens(request.headers(), PROTOCOL_HEADER)
        .find_map(|offer| supported.iter().find(|known| **known == offer));
    let refusal = || {
        ApiError::new(Reason::Forbidden, format_args!("unable to negotiate protocol: the server accepts {supported:?}"))
    };
    let &protocol = chosen.ok_or_else(refusal)?;
    let mut response = web::switch(request, HeaderValue::from_static(NAME), move |io| serve(io, protocol));
    response.headers_mut().insert(PROTOCOL_HEADER, HeaderValue::from_static(protocol));
    Ok(response)
}

/// A stream that the client has opened.
pub struct Stream {
    /// Names are in lower case.
    pub headers: HashMap<String, String>,
    /// Ends when the client has closed its side.
    pub incoming: mpsc::Receiver<Bytes>,
    pub writer: Writer,
}

#[derive(Clone)]
pub struct Writer {
    id: u32,
    frames: mpsc::Sender<Vec<u8>>,
    /// Closed when the client has reset the stream, or has gone.
    alive: mpsc::Sender<()>,
}

fn frame(first_word: u32, flags: u8, payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::with_capacity(8 + payload.len());
    frame.put_u32(first_word);
    frame.put_u32(u32::from(flags) << 24 | payload.len() as u32);
    frame.extend_from_slice(payload);
    frame
}

fn reset(id: u32, status: u32) -> Vec<u8> {
    frame(CONTROL | u32::from(RST_STREAM), 0, &[id.to_be_bytes(), status.to_be_bytes()].concat())
}

impl Writer {
    pub async fn write(&self, data: &[u8]) -> Result<()> {
        for chunk in data.chunks(CHUNK) {
            self.frames.send(frame(self.id, 0, chunk)).await?;
        }
        Ok(())
    }

    pub async fn finish(&self) -> Result<()> {
        Ok(self.frames.send(frame(self.id, FIN, &[])).await?)
    }

    pub async fn reset(&self) -> Result<()> {
        Ok(self.frames.send(reset(self.id, CANCEL)).await?)
    }

    pub async fn abandoned(&self) {
        self.alive.closed().await;
    }
}

/// Serves a connection, and yields the streams that the client opens. It closes when that queue and they are dropped.
pub fn serve(io: Box<dyn Io>) -> mpsc::Receiver<Stream> {
    let ((opened, streams), (frames, mut queue)) = (mpsc::channel(BACKLOG), mpsc::channel::<Vec<u8>>(BACKLOG));
    tokio::spawn(async move {
        let (reader, mut writer) = tokio::io::split(io);
        let mut session = Session {
            frames: frames.downgrade(),
            opened: opened.clone(),
            inflater: Decompress::new(true),
            open: HashMap::new(),
            has_replied: false,
        };
        let write = async {
            let mut own = Some(frames);
            loop {
                tokio::select! {
                    frame = queue.recv() => match frame {
                        Some(frame) => writer.write_all(&frame).await?,
                        None => return Ok(writer.flush().await?),
                    },
                    () = opened.closed(), if own.is_some() => own = None,
                }
                if queue.is_empty() {
                    writer.flush().await?;
                }
            }
        };
        converse(session.read(BufReader::with_capacity(CHUNK, reader)), write).await;
    });
    streams
}

struct Open {
    data: Option<mpsc::Sender<Bytes>>,
    alive: mpsc::Receiver<()>,
}

struct Session {
    frames: mpsc::WeakSender<Vec<u8>>,
    opened: mpsc::Sender<Stream>,
    inflater: Decompress,
    open: HashMap<u32, Open>,
    has_replied: bool,
}

impl Session {
    async fn read(&mut self, mut reader: impl AsyncRead + Unpin) -> Result<()> {
        loop {
            let first_word = match reader.read_u32().await {
                Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => return Ok(()),
                other => other?,
            };
            let second_word = reader.read_u32().await?;
            let (flags, mut payload) = ((second_word >> 24) as u8, vec![0; second_word as usize & 0xff_ffff]);
            reader.read_exact(&mut payload).await?;
            let payload = Bytes::from(payload);
            if first_word >> 31 == 0 {
                self.deliver(first_word, flags, payload).await;
            } else {
                self.control(first_word, flags, payload).await?;
            }
        }
    }

    async fn deliver(&mut self, id: u32, flags: u8, payload: Bytes) {
        let Some(stream) = self.open.get_mut(&id) else { return };
        let is_unwanted = match stream.data.as_ref().filter(|_| !payload.is_empty()) {
            Some(data) => data.send(payload).await.is_err(),
            None => false,
        };
        if is_unwanted || flags & FIN != 0 {
            stream.data = None;
        }
    }

    async fn control(&mut self, first_word: u32, flags: u8, mut payload: Bytes) -> Result<()> {
        let Some(frames) = self.frames.upgrade() else { return Ok(()) };
        match first_word as u16 {
            PING => frames.send(frame(first_word, 0, &payload)).await?,
            RST_STREAM => drop(self.open.remove(&payload.try_get_u32()?)),
            HEADERS => drop(self.inflate(payload.get(4..).context("a frame is too short")?)?),
            SYN_STREAM => {
                let id = payload.try_get_u32()? & 0x7fff_ffff;
                let headers = self.inflate(payload.get(6..).context("a frame is too short")?)?;
                self.open.retain(|_, stream| !stream.alive.is_closed());
                if self.open.len() >= MOST_STREAMS {
                    return Ok(frames.send(reset(id, REFUSED)).await?);
                }
                frames.send(self.acceptance(id)).await?;
                let ((data, incoming), (alive, held)) = (mpsc::channel(BACKLOG), mpsc::channel(1));
                self.open.insert(id, Open { data: (flags & FIN == 0).then_some(data), alive: held });
                self.opened.send(Stream { headers, incoming, writer: Writer { id, frames, alive } }).await.ok();
            }
            _ => {}
        }
        Ok(())
    }

    /// A SYN_REPLY with no headers. Four zero bytes need no compressor: they go as a stored block, then a sync marker.
    fn acceptance(&mut self, id: u32) -> Vec<u8> {
        let zlib_header: &[u8] = if std::mem::replace(&mut self.has_replied, true) { &[] } else { &[0x78, 0x01] };
        let block = [0, 4, 0, !4, 0xff, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff];
        frame(CONTROL | u32::from(SYN_REPLY), 0, &[&id.to_be_bytes(), zlib_header, &block].concat())
    }

    fn inflate(&mut self, block: &[u8]) -> Result<HashMap<String, String>> {
        let (mut plain, start) = (Vec::with_capacity(LARGEST_HEADERS), self.inflater.total_in());
        if let Err(error) = self.inflater.decompress_vec(block, &mut plain, FlushDecompress::Sync) {
            ensure!(error.needs_dictionary().is_some(), error);
            self.inflater.set_dictionary(&dictionary())?;
            // The dictionary is asked for right after the zlib header and its four-byte checksum.
            ensure!(start == 0, "a dictionary was asked for in mid-stream");
            self.inflater.decompress_vec(block.get(6..).unwrap_or_default(), &mut plain, FlushDecompress::Sync)?;
        }
        ensure!(plain.len() < LARGEST_HEADERS, "a stream's headers are over {LARGEST_HEADERS} bytes");
        let mut rest = plain.as_slice();
        let count = rest.try_get_u32()?;
        let mut text = || {
            let length = rest.try_get_u32()? as usize;
            anyhow::Ok(String::from_utf8_lossy(rest.split_off(..length).context("a header is cut short")?).into_owned())
        };
        (0..count).map(|_| Ok((text()?.to_ascii_lowercase(), text()?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use flate2::{Compress, Compression, FlushCompress};

    use super::*;

    #[tokio::test]
    async fn streams_open_carry_data_and_end() {
        let mut deflater = Compress::new(Compression::best(), true);
        // The checksum that the specification gives for its dictionary.
        assert_eq!(deflater.set_dictionary(&dictionary()).unwrap(), 0xe3c6_a7c2);
        let (mut client, server) = tokio::io::duplex(4096);
        let mut streams = serve(Box::new(server));
        for id in [1u32, 3] {
            let mut payload = Vec::with_capacity(256);
            payload.extend(id.to_be_bytes().into_iter().chain([0; 6]));
            deflater.compress_vec(b"\0\0\0\x01\0\0\0\x04Port\0\0\0\x0280", &mut payload, FlushCompress::Sync).unwrap();
            client.write_all(&[frame(CONTROL | 1, 0, &payload), frame(id, FIN, b"hello")].concat()).await.unwrap();
            let mut stream = streams.recv().await.unwrap();
            assert_eq!(stream.headers["port"], "80");
            assert_eq!((stream.incoming.recv().await.unwrap(), stream.incoming.recv().await), ("hello".into(), None));
            client.write_all(&reset(id, CANCEL)).await.unwrap();
            stream.writer.abandoned().await;
        }
        client.write_all(&frame(CONTROL | 1, 0, b"short")).await.unwrap();
        assert!(streams.recv().await.is_none());
    }
}
