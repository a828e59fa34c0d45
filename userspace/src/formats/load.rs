//! Opens a profile of any format, which its first bytes decide.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::{classic, folded, perf_data, syscap};
use crate::code::symbols::Search;
use crate::profile::{Detail, Profile, capture};

/// Enough of a file to recognise it.
const HEAD_BYTES: u64 = 4096;
const BUFFER_BYTES: usize = 1 << 16;

/// UTF-16 is converted in memory, so it has a limit that other text does not.
const MAX_UTF16_BYTES: u64 = 1 << 30;

const KNOWN: &str = "a sysprof-rs capture, perf.data, .syscap, sysprof 1.x XML or folded stacks";

/// Reads the profile at `path`, or from standard input for `-`. Its locations may lack names yet.
pub fn load(path: &Path, detail: Detail, search: &Search) -> Result<Profile> {
    let file = match path.to_str() {
        Some("-") => io::stdin().as_fd().try_clone_to_owned().map(File::from),
        _ => File::open(path),
    };
    let read_path = || read(&file?, detail, search);
    read_path().with_context(|| format!("cannot read {}", path.display()))
}

/// The file itself or, for a pipe, a temporary copy of all that comes out of it.
fn seekable(file: &File, mut input: impl Read) -> Result<File> {
    if file.metadata()?.is_file() {
        return Ok(file.try_clone()?);
    }
    let mut copy = tempfile::tempfile().context("cannot make a temporary file; set TMPDIR")?;
    io::copy(&mut input, &mut copy).context("cannot copy it to a temporary file; set TMPDIR")?;
    Ok(copy)
}

fn read(file: &File, detail: Detail, search: &Search) -> Result<Profile> {
    ensure!(
        !file.metadata()?.is_dir(),
        "it is a directory, and not {KNOWN}"
    );
    let mut head = Vec::new();
    file.take(HEAD_BYTES).read_to_end(&mut head)?;
    let input = BufReader::with_capacity(BUFFER_BYTES, Cursor::new(head.clone()).chain(file));
    match head[..] {
        [] => bail!("it is empty"),
        _ if head.starts_with(&capture::MAGIC[..head.len().min(8)]) => capture::read(input, detail),
        _ if head.starts_with(perf_data::MAGIC) => match perf_data::is_stream(&head) {
            true => perf_data::read_stream(input, detail, search),
            false => perf_data::read_file(seekable(file, input)?, detail, search),
        }
        .context("as perf.data"),
        _ if head.starts_with(perf_data::SWAPPED_MAGIC) => bail!(
            "it is a perf.data of a big-endian machine, and only little-endian ones are read: \
             fold the output of `perf script` instead"
        ),
        _ if head.starts_with(&syscap::MAGIC) => {
            let input = BufReader::with_capacity(BUFFER_BYTES, seekable(file, input)?);
            syscap::read(input, detail).context("as .syscap")
        }
        [0xff, 0xfe, ..] => read_utf16(input, u16::from_le_bytes),
        [0xfe, 0xff, ..] => read_utf16(input, u16::from_be_bytes),
        [0x1f, 0x8b, ..] => bail!(
            "it is compressed with gzip: unpack it first (pprof files are written, but not read)"
        ),
        [0x28, 0xb5, 0x2f, 0xfd, ..]
        | [0xfd, b'7', b'z', b'X', b'Z', ..]
        | [b'P', b'K', 3, 4, ..] => {
            bail!("it is compressed: unpack it first")
        }
        [0x7f, b'E', b'L', b'F', ..] => {
            bail!("it is a program, not a profile: record one with `sysprof-rs record -- PROGRAM`")
        }
        _ => read_text(&head, input),
    }
}

fn read_text(head: &[u8], input: impl BufRead) -> Result<Profile> {
    ensure!(!head.contains(&0), "it is not {KNOWN}");
    if classic::recognise(head) {
        return classic::read(input).context("as sysprof 1.x XML");
    }
    folded::read(input).context("as folded stacks")
}

/// Windows PowerShell writes redirected output so.
fn read_utf16(input: impl Read, unit: fn([u8; 2]) -> u16) -> Result<Profile> {
    let mut bytes = Vec::new();
    input.take(MAX_UTF16_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_UTF16_BYTES,
        "it is UTF-16 and over the limit of 1 GiB for that: convert it to UTF-8"
    );
    let units = bytes.as_chunks().0.iter().skip(1).map(|&pair| unit(pair));
    let text: String = char::decode_utf16(units)
        .map(|c| c.unwrap_or(char::REPLACEMENT_CHARACTER))
        .collect();
    let text = text.as_bytes();
    read_text(&text[..text.len().min(HEAD_BYTES as usize)], text)
}
