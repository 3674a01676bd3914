//! WebSocket, with Kubernetes' subprotocols on top.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::{SinkExt, Stream, StreamExt};
use http::HeaderValue;
use http::header::{SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_PROTOCOL};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use skeg_api::{ApiError, ApiResult};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};

use super::{Ends, converse};
use crate::web::{self, CHUNK, Io, Request, Response};

pub type Socket = WebSocketStream<Box<dyn Io>>;

/// From RFC 6455.
const ACCEPT_SUFFIX: &[u8] = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
const LARGEST_MESSAGE: usize = 32 << 20;
/// A message on this channel names another that the client has closed.
const CLOSE_CHANNEL: u8 = 255;

pub fn is_requested(request: &Request) -> bool {
    web::upgrade_of(request.headers()).is_some_and(|protocol| protocol.eq_ignore_ascii_case("websocket"))
}

/// Switches to the first subprotocol on offer that is `supported`. The empty one stands for no offer at all.
pub fn accept<Served: Future<Output = ()> + Send>(
    request: &mut Request,
    supported: &[&'static str],
    serve: impl FnOnce(Socket, &'static str) -> Served + Send + 'static,
) -> ApiResult<Response> {
    let mut offered: Vec<_> = web::tokens(request.headers(), SEC_WEBSOCKET_PROTOCOL.as_str()).collect();
    offered.extend(offered.is_empty().then_some(""));
    let chosen = offered.iter().find_map(|offer| supported.iter().find(|known| *known == offer));
    let &protocol =
        chosen.ok_or_else(|| ApiError::bad_request(format_args!("no subprotocol on offer is one of {supported:?}")))?;
    let key = request
        .headers()
        .get(SEC_WEBSOCKET_KEY)
        .ok_or_else(|| ApiError::bad_request("Sec-WebSocket-Key is missing"))?;
    let proof = BASE64_STANDARD.encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, &[key.as_bytes(), ACCEPT_SUFFIX].concat()));
    let mut response = web::switch(request, HeaderValue::from_static("websocket"), async move |io| {
        let limit = Some(LARGEST_MESSAGE);
        let config = WebSocketConfig::default().read_buffer_size(CHUNK).max_message_size(limit).max_frame_size(limit);
        serve(WebSocketStream::from_raw_socket(io, Role::Server, Some(config)).await, protocol).await;
    });
    response.headers_mut().insert(SEC_WEBSOCKET_ACCEPT, proof.try_into().map_err(web::internal)?);
    response
        .headers_mut()
        .extend((!protocol.is_empty()).then(|| (SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(protocol))));
    Ok(response)
}

fn is_text(protocol: &str) -> bool {
    protocol.contains("base64")
}

/// Sends `outgoing` and then closes, and hands each data message that comes to `receive`.
async fn exchange<Received: Future<Output = anyhow::Result<()>>>(
    socket: Socket,
    outgoing: impl Stream<Item = Message>,
    mut receive: impl FnMut(Bytes) -> Received,
) {
    let (mut sink, mut source) = socket.split();
    let read = async {
        while let Some(message) = source.next().await.transpose()? {
            if message.is_binary() || message.is_text() {
                receive(message.into_data()).await?;
            }
        }
        Ok(())
    };
    let write = async {
        let close = Message::Close(Some(CloseFrame { code: CloseCode::Normal, reason: "".into() }));
        Ok(sink.send_all(&mut std::pin::pin!(outgoing.chain(futures_util::stream::iter([close])).map(Ok))).await?)
    };
    converse(read, write).await;
}

/// The `channel.k8s.io` family: each message starts with its channel's number.
pub async fn carry_channels(socket: Socket, protocol: &str, Ends { incoming, mut outgoing }: Ends) {
    let (is_text, incoming) = (is_text(protocol), &incoming);
    let messages =
        futures_util::stream::poll_fn(|context| outgoing.poll_recv(context)).map(|(channel, data)| match is_text {
            true => {
                Message::text(format!("{}{}", char::from(b'0'.wrapping_add(channel)), BASE64_STANDARD.encode(data)))
            }
            false => Message::binary([&[channel], &data[..]].concat()),
        });
    let receive = |message: Bytes| async move {
        let event = match message[..] {
            [] => return Ok(()),
            [CLOSE_CHANNEL, channel] => (channel, None),
            [digit, ref text @ ..] if is_text => (digit.wrapping_sub(b'0'), Some(BASE64_STANDARD.decode(text)?.into())),
            [channel, ..] => (channel, Some(message.slice(1..))),
        };
        // Input that comes after the process has ended has nowhere to go.
        incoming.send(event).await.ok();
        Ok(())
    };
    exchange(socket, messages, receive).await;
}

/// The `binary.k8s.io` family: output only. The first message is empty.
pub async fn carry_output(socket: Socket, protocol: &str, chunks: impl Stream<Item = Bytes>) {
    let encode =
        |chunk| if is_text(protocol) { Message::text(BASE64_STANDARD.encode(chunk)) } else { Message::Binary(chunk) };
    exchange(socket, futures_util::stream::iter([Bytes::new()]).chain(chunks).map(encode), |_| async { Ok(()) }).await;
}

/// A byte stream inside binary messages.
pub fn tunnel(socket: Socket) -> Box<dyn Io> {
    let (inner, outer) = tokio::io::duplex(2 * CHUNK);
    tokio::spawn(async move {
        let (reader, writer) = tokio::io::split(inner);
        let messages = futures_util::stream::unfold(reader, |mut reader| async {
            let mut chunk = Vec::with_capacity(CHUNK);
            matches!(reader.read_buf(&mut chunk).await, Ok(1..)).then(|| (Message::binary(chunk), reader))
        });
        let writer = &tokio::sync::Mutex::new(writer);
        exchange(socket, messages, |data| async move { Ok(writer.lock().await.write_all(&data).await?) }).await;
    });
    Box::new(outer)
}
