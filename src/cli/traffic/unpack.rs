//! Compressed input, known by its first bytes and unpacked within a limit.
//!
//! Each library decodes one member. A file may hold several, as `cat` leaves them, and zeros may
//! pad them, as tape archives and block devices do.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Cursor, ErrorKind, Read};

use bzip2::bufread::BzDecoder;
use flate2::bufread::GzDecoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};
use xz4rust::XzDecoder;

/// Logs unpack 10 to 50 times. Deflate's ceiling, which bombs approach, is about 1,000.
const MAX_RATIO: u64 = 200;
/// Up to this size, any ratio is harmless.
const FREE_BYTES: u64 = 64 << 20;
/// The largest dictionary that an xz file may ask for: twice that of `xz -9`, and what zstd allows.
const MAX_DICTIONARY: usize = 128 << 20;

type Packed<'a> = Box<dyn BufRead + 'a>;
type Open = for<'a> fn(Packed<'a>) -> io::Result<Member<'a>>;

/// `input` as it is, or unpacked. `packed` tells how many of its bytes have been read.
pub fn unpacked<'a>(mut input: impl Read + 'a, packed: &'a Cell<u64>) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    input.by_ref().take(6).read_to_end(&mut magic)?;
    let (tool, open): (_, Open) = match magic[..] {
        [0x1F, 0x8B, ..] => ("gzip", |input| Ok(Member::Gzip(Box::new(GzDecoder::new(input))))),
        [b'B', b'Z', b'h', b'1'..=b'9', ..] => ("bzip2", |input| Ok(Member::Bzip2(BzDecoder::new(input)))),
        [0xFD, b'7', b'z', b'X', b'Z', 0] => ("xz", open_xz),
        [0x28, 0xB5, 0x2F, 0xFD, ..] | [0x50..=0x5F, 0x2A, 0x4D, 0x18, ..] => ("zstd", open_zstd),
        [b'P', b'K', 3, 4, ..] => {
            return Err(io::Error::other("it is a zip archive; use `unzip -p FILE | weirgate replay -`"));
        }
        _ => return Ok(Box::new(Cursor::new(magic).chain(input))),
    };
    let input = Box::new(BufReader::with_capacity(32 << 10, Cursor::new(magic).chain(input)));
    Ok(Box::new(Unpacker { tool, open, member: Some(Member::Ended(input)), packed, unpacked: 0 }))
}

enum Member<'a> {
    Gzip(Box<GzDecoder<Packed<'a>>>),
    Bzip2(BzDecoder<Packed<'a>>),
    Xz(Box<XzDecoder<'static>>, Packed<'a>),
    Zstd(Box<(FrameDecoder, Packed<'a>)>),
    /// The input after the end of a member.
    Ended(Packed<'a>),
}

fn open_xz(input: Packed<'_>) -> io::Result<Member<'_>> {
    Ok(Member::Xz(XzDecoder::in_heap_with_alloc_dict_size(0, MAX_DICTIONARY), input))
}

fn open_zstd(mut input: Packed<'_>) -> io::Result<Member<'_>> {
    let mut decoder = FrameDecoder::new();
    match decoder.init(&mut input) {
        Ok(()) => Ok(Member::Zstd(Box::new((decoder, input)))),
        // Parallel compressors put their index in such frames.
        Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame { length, .. })) => {
            match io::copy(&mut input.by_ref().take(length.into()), &mut io::sink())? == u64::from(length) {
                true => Ok(Member::Ended(input)),
                false => Err(ErrorKind::UnexpectedEof.into()),
            }
        }
        Err(error) => Err(io::Error::other(error)),
    }
}

impl<'a> Member<'a> {
    /// Decodes some bytes, or none, and gives the state after them.
    fn read(self, buffer: &mut [u8]) -> io::Result<(usize, Self)> {
        Ok(match self {
            Self::Gzip(mut decoder) => match decoder.read(buffer)? {
                0 => (0, Self::Ended(decoder.into_inner())),
                read => (read, Self::Gzip(decoder)),
            },
            Self::Bzip2(mut decoder) => match decoder.read(buffer)? {
                0 => (0, Self::Ended(decoder.into_inner())),
                read => (read, Self::Bzip2(decoder)),
            },
            Self::Xz(mut decoder, mut input) => {
                let bytes =
                    Some(input.fill_buf()?).filter(|bytes| !bytes.is_empty()).ok_or(ErrorKind::UnexpectedEof)?;
                let step = decoder.decode(bytes, buffer).map_err(io::Error::other)?;
                input.consume(step.input_consumed());
                let next = if step.is_end_of_stream() { Self::Ended(input) } else { Self::Xz(decoder, input) };
                (step.output_produced(), next)
            }
            Self::Zstd(mut state) => {
                let (decoder, input) = &mut *state;
                if decoder.can_collect() == 0 && !decoder.is_finished() {
                    decoder.decode_blocks(input, BlockDecodingStrategy::UptoBlocks(1)).map_err(io::Error::other)?;
                }
                match decoder.read(buffer)? {
                    0 if decoder.is_finished() => match decoder.get_checksum_from_data() {
                        stated @ Some(_) if stated != decoder.get_calculated_checksum() => {
                            return Err(io::Error::other("the checksum is wrong"));
                        }
                        _ => (0, Self::Ended(state.1)),
                    },
                    read => (read, Self::Zstd(state)),
                }
            }
            Self::Ended(_) => (0, self),
        })
    }
}

struct Unpacker<'a> {
    tool: &'static str,
    open: Open,
    /// `None` at the end of the input, and after an error.
    member: Option<Member<'a>>,
    packed: &'a Cell<u64>,
    unpacked: u64,
}

impl Unpacker<'_> {
    fn decode(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = self.member.take() {
            let (read, member) = match member {
                Member::Ended(mut input) => match input.fill_buf()?.iter().take_while(|&&byte| byte == 0).count() {
                    0 if input.fill_buf()?.is_empty() => break,
                    0 => (0, (self.open)(input)?),
                    zeros => {
                        input.consume(zeros);
                        (0, Member::Ended(input))
                    }
                },
                member => member.read(buffer)?,
            };
            self.member = Some(member);
            if read > 0 {
                return Ok(read);
            }
        }
        Ok(0)
    }
}

impl Read for Unpacker<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() {
            return Ok(0);
        }
        let tool = self.tool;
        let article = if tool == "xz" { "an" } else { "a" };
        let damaged = |error| {
            io::Error::other(format!(
                "the {tool} data is damaged or cut off ({error}); if `{tool} -dc` can read it, pipe it in"
            ))
        };
        let read = self.decode(buffer).map_err(damaged)?;
        self.unpacked += read as u64;
        if self.unpacked > FREE_BYTES && self.unpacked / MAX_RATIO > self.packed.get() {
            return Err(io::Error::other(format!(
                "it unpacks past the limit of {MAX_RATIO} times its size, as {article} {tool} bomb does; \
                 if you trust it, use `{tool} -dc FILE | weirgate replay -`"
            )));
        }
        Ok(read)
    }
}
