//! One socket to a server: commands go out, and whole replies come back in their order.
//!
//! It never retries or reconnects, so nothing is sent twice behind our back. The task that waits for a
//! reply also reads it. If another task did, a busy runtime could leave it unread until it looked late.

use std::future::poll_fn;
use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use redis::{Cmd, Pipeline, RedisConnectionInfo, RedisResult, Value};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Far above the layout of the largest Cluster.
const LONGEST_REPLY: usize = 64 << 20;

pub(super) trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for S {}

pub(super) struct Connection {
    stream: Box<dyn Stream>,
    /// Commands that are not flushed yet, and how many of their bytes are written.
    output: Vec<u8>,
    written: usize,
    input: Vec<u8>,
    unread: Range<usize>,
    /// How many of the next replies nobody waits for.
    pub abandoned: usize,
}

impl Connection {
    pub async fn log_in(stream: impl Stream, login: &RedisConnectionInfo) -> RedisResult<Self> {
        let (stream, input) = (Box::new(stream), vec![0; 16 << 10]);
        let mut connection = Self { stream, output: Vec::new(), written: 0, input, unread: 0..0, abandoned: 0 };
        let mut commands = redis::pipe();
        if let Some(password) = login.password() {
            commands.cmd("AUTH").arg(login.username()).arg(password);
        }
        if login.db() != 0 {
            commands.cmd("SELECT").arg(login.db());
        }
        Value::Array(connection.exchange(&commands).await?).extract_error()?;
        Ok(connection)
    }

    /// Sends `commands` and returns their replies. If it is dropped sooner, the connection must be too.
    pub async fn exchange(&mut self, commands: &Pipeline) -> RedisResult<Vec<Value>> {
        commands.cmd_iter().for_each(|command| self.queue(command));
        let mut replies = Vec::new();
        while replies.len() < commands.len() {
            replies.push(poll_fn(|context| self.poll_reply(context).map_ok(redis::parse_redis_value)).await??);
        }
        Ok(replies)
    }

    /// The command is written when the connection is next polled.
    pub fn queue(&mut self, command: &Cmd) {
        command.write_packed_command(&mut self.output);
    }

    /// Writes what is queued, and gives the bytes of the next reply.
    pub fn poll_reply(&mut self, context: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let _ = self.poll_flush(context)?;
        loop {
            let Range { start, end } = self.unread;
            if let Some(length) = reply_length(&self.input[start..end]) {
                self.unread.start += length;
                match self.abandoned.checked_sub(1) {
                    Some(rest) => self.abandoned = rest,
                    None => return Poll::Ready(Ok(&self.input[start..start + length])),
                }
                continue;
            }
            self.input.copy_within(start..end, 0);
            self.unread = 0..end - start;
            if self.unread.end == self.input.len() {
                if self.input.len() >= LONGEST_REPLY {
                    return Poll::Ready(Err(io::Error::other("the reply is too long to be Redis's")));
                }
                self.input.resize(2 * self.input.len(), 0);
            }
            let mut room = ReadBuf::new(&mut self.input[self.unread.end..]);
            ready!(Pin::new(&mut self.stream).poll_read(context, &mut room))?;
            match room.filled().len() {
                0 => return Poll::Ready(Err(io::Error::other("the server closed the connection"))),
                read => self.unread.end += read,
            }
        }
    }

    fn poll_flush(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.written < self.output.len() {
            match ready!(Pin::new(&mut self.stream).poll_write(context, &self.output[self.written..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.written += written,
            }
        }
        if self.written > 0 {
            ready!(Pin::new(&mut self.stream).poll_flush(context))?;
            self.output.clear();
            self.written = 0;
        }
        Poll::Ready(Ok(()))
    }
}

/// The first line of `bytes`, without its end, and what follows it.
fn split_line(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = bytes.windows(2).position(|pair| pair == b"\r\n")?;
    Some((&bytes[..end], &bytes[end + 2..]))
}

/// The length of the first reply, once all of it is there. Whether it is valid is for its reader to find.
fn reply_length(bytes: &[u8]) -> Option<usize> {
    let (mut rest, mut values) = (bytes, 1_usize);
    while values > 0 {
        let line;
        (line, rest) = split_line(rest)?;
        values -= 1;
        let size = line.get(1..).and_then(|digits| str::from_utf8(digits).ok()?.parse::<usize>().ok());
        match (line.first(), size) {
            (Some(b'$'), Some(size)) => rest = rest.get(size.saturating_add(2)..)?,
            (Some(b'*'), Some(size)) => values = values.saturating_add(size),
            _ => {}
        }
    }
    Some(bytes.len() - rest.len())
}

/// The content of a reply that is a string. It spares the script's replies the general parser.
pub(super) fn as_string(reply: &[u8]) -> Option<&[u8]> {
    split_line(reply.strip_prefix(b"$")?)?.1.strip_suffix(b"\r\n")
}

#[test]
fn a_reply_has_a_length_only_once_it_is_whole() {
    for reply in ["+OK\r\n", "-ERR 3\r\n", "$-1\r\n", "$4\r\n\r\n\r\n\r\n", "*3\r\n*0\r\n:5\r\n*2\r\n$0\r\n\r\n*-1\r\n"]
    {
        assert!((0..reply.len()).all(|end| reply_length(&reply.as_bytes()[..end]).is_none()), "{reply:?}");
        assert_eq!(reply_length(format!("{reply}+next").as_bytes()), Some(reply.len()), "{reply:?}");
    }
}
