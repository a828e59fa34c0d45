//! Loads a profile in any supported format, detecting format and compression from its first bytes.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::decompress::Compression;
use super::import::ImportOptions;
use super::limits::Budget;
use super::{classic, folded, perf_data, perf_script, pprof, syscap, unsupported};
use crate::code::symbols::SearchOptions;
use crate::profile::{Detail, Profile, capture};

/// Number of leading bytes used for format detection.
const HEAD_BYTES: u64 = 4096;
const BUFFER_BYTES: usize = 1 << 16;
/// Maximum nested compression. pprof files are already gzipped, and may be compressed again.
const MAX_LAYERS: usize = 2;

const KNOWN_FORMATS: &str = "a sysprof-rs capture, perf.data, the text of `perf script`, pprof, .syscap, \
    sysprof 1.x XML or folded stacks";

/// Reads the profile at `path`, or from standard input for `-`. It may still need symbolizing.
pub fn load(path: &Path, detail: Detail, search: &SearchOptions) -> Result<Profile> {
    let read_path = || {
        let file = match path.to_str() {
            Some("-") => io::stdin().as_fd().try_clone_to_owned().map(File::from)?,
            _ => File::open(path)?,
        };
        let metadata = file.metadata()?;
        ensure!(
            !metadata.is_dir(),
            "it is a directory, and not {KNOWN_FORMATS}"
        );
        let regular = metadata.is_file().then_some(&metadata);
        let import = ImportOptions {
            detail,
            search: search.clone(),
            budget: Budget::new(regular.map_or(0, |it| it.len())),
            modified: regular.and_then(|it| it.mtime().try_into().ok()),
        };
        let mut profile = match regular {
            Some(_) => read(&file, Some(&file), &import)?,
            None => read(import.budget.metered(&file), None, &import)?,
        };
        profile.info.file_bytes = Some(import.budget.file_bytes());
        Ok(profile)
    };
    read_path().with_context(|| format!("cannot read {}", path.display()))
}

#[cfg(any(test, fuzzing))]
pub fn read_bytes(bytes: &[u8], detail: Detail) -> Result<Profile> {
    read(bytes, None, &ImportOptions::new(detail))
}

/// Decompresses and parses `input`. `file` is the underlying file, if that is seekable.
fn read<'a>(input: impl Read + 'a, file: Option<&File>, import: &ImportOptions) -> Result<Profile> {
    let mut input: Box<dyn Read + 'a> = Box::new(input);
    let mut layers = Vec::new();
    loop {
        let mut head = Vec::new();
        let outcome = input.by_ref().take(HEAD_BYTES).read_to_end(&mut head);
        let stream = Cursor::new(head.clone()).chain(input);
        if let Some(compression) = Compression::of(&head) {
            ensure!(
                layers.len() < MAX_LAYERS,
                "it has more than {MAX_LAYERS} layers of compression: decompress it first"
            );
            layers.push(compression.name());
            input = compression.decoder(stream, &import.budget)?;
            continue;
        }
        // Windows PowerShell writes redirected output in UTF-16.
        // The decoder passes a lone byte order mark through, so require one more byte.
        if let [0xff, 0xfe, _, ..] | [0xfe, 0xff, _, ..] = head[..] {
            layers.push("UTF-16");
            input = Box::new(encoding_rs_io::DecodeReaderBytes::new(stream));
            continue;
        }
        let file = file.filter(|_| layers.is_empty());
        let stream = BufReader::with_capacity(BUFFER_BYTES, stream);
        let profile = (outcome.map_err(anyhow::Error::from))
            .and_then(|_| read_uncompressed(&head, stream, file, import));
        return match layers.last() {
            Some(layer) => profile.with_context(|| format!("inside {layer}")),
            None => profile,
        };
    }
}

/// Returns `file` or, if there is none, a temporary file with the contents of `input`.
fn seekable(file: Option<&File>, mut input: impl Read) -> Result<File> {
    if let Some(file) = file {
        return Ok(file.try_clone()?);
    }
    let mut copy = tempfile::tempfile().context("cannot make a temporary file; set TMPDIR")?;
    io::copy(&mut input, &mut copy).context("cannot copy it to a temporary file in TMPDIR")?;
    Ok(copy)
}

fn read_uncompressed(
    head: &[u8],
    input: impl BufRead,
    file: Option<&File>,
    import: &ImportOptions,
) -> Result<Profile> {
    ensure!(!head.is_empty(), "it is empty");
    // Captures have their own limits, which admit everything that the recorder writes.
    if head.starts_with(&capture::MAGIC[..head.len().min(8)]) {
        return capture::read(input, import.detail);
    }
    let profile = match head {
        _ if head.starts_with(perf_data::MAGIC) && perf_data::is_pipe(head) => {
            perf_data::read_pipe(input, import).context("as perf.data")
        }
        _ if head.starts_with(perf_data::MAGIC) => {
            perf_data::read_file(seekable(file, input)?, import).context("as perf.data")
        }
        _ if head.starts_with(perf_data::SWAPPED_MAGIC) => bail!(
            "it is a perf.data of a big-endian machine, and only little-endian ones are read: \
             give the output of `perf script` instead"
        ),
        _ if head.starts_with(&syscap::MAGIC) => {
            let input = BufReader::with_capacity(BUFFER_BYTES, seekable(file, input)?);
            syscap::read(input, import).context("as .syscap")
        }
        [b'P', b'K', 3, 4, ..] | [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => {
            bail!("it is compressed, and not with gzip, zstd or xz: decompress it first")
        }
        _ if head.get(257..262) == Some(b"ustar") => bail!("it is a tar archive: unpack it first"),
        [0x7f, b'E', b'L', b'F', ..] => {
            bail!("it is a program, not a profile: record one with `sysprof-rs record -- PROGRAM`")
        }
        _ if pprof::recognise(head) => pprof::read(input, import).context("as pprof"),
        _ => read_text(head, input, import),
    }?;
    import.budget.check_expansion(&profile)?;
    Ok(profile)
}

fn read_text(head: &[u8], input: impl BufRead, import: &ImportOptions) -> Result<Profile> {
    if let Some((format, remedy)) = unsupported::identify(head) {
        bail!("it is {format}, which sysprof-rs does not read: {remedy}");
    }
    ensure!(!head.contains(&0), "it is not {KNOWN_FORMATS}");
    if classic::recognise(head) {
        return classic::read(input, &import.budget).context("as sysprof 1.x XML");
    }
    if perf_script::recognise(head) {
        return perf_script::read(input, import).context("as the text of `perf script`");
    }
    folded::read_with_budget(input, &import.budget).with_context(|| match folded::recognise(head) {
        true => "as folded stacks".into(),
        false => format!("it does not look like {KNOWN_FORMATS}; as folded stacks"),
    })
}
