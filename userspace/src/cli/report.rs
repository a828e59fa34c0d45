//! `sysprof-rs report`: prints a profile as text or JSON.

use std::ffi::OsStr;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use clap::builder::{EnumValueParser, PossibleValue, TypedValueParser};

use super::input::{InputArgs, parse_percent};
use crate::analysis::{GroupBy, Selection};
use crate::profile::Detail;
use crate::sys::stderr;
use crate::ui::report::{self, Format, Options, Style};

#[derive(clap::Args)]
pub struct Args {
    /// Captures, directories of them, perf.data, `perf script` text, pprof, .syscap, sysprof 1.x
    /// XML or folded stacks, optionally compressed; - for stdin. Several are merged [default:
    /// profile.sysprof]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    #[arg(short, long, value_enum, default_value_t)]
    format: Format,
    /// Print JSON that includes the view selected by --format or --by
    #[arg(long)]
    json: bool,
    /// Group samples by this instead of by function
    #[arg(long, value_parser = BreakdownParser, value_name = "WHAT", conflicts_with = "function")]
    by: Option<Breakdown>,
    /// Depth of the caller tree, or `all`
    #[arg(long, value_name = "LEVELS", value_parser = parse_depth)]
    depth: Option<usize>,
    /// Show callees, callers, lines, disassembly or off-CPU waits of this function (name or regex)
    #[arg(long, value_name = "NAME")]
    function: Option<String>,
    /// Hide entries below this percentage [default: chosen to fit a screen or two]
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    min_percent: Option<f64>,
    /// Maximum number of functions, groups or wait sites to list; with --by time, of stretches
    #[arg(short = 'n', long, value_name = "COUNT")]
    limit: Option<usize>,
    #[command(flatten)]
    input: InputArgs,
}

#[derive(Clone)]
struct Breakdown {
    by: GroupBy,
    label: Option<String>,
}

/// Parses a [`GroupBy`] value or `label=KEY`.
#[derive(Clone)]
struct BreakdownParser;

impl TypedValueParser for BreakdownParser {
    type Value = Breakdown;

    fn parse_ref(
        &self,
        command: &clap::Command,
        arg: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<Breakdown, clap::Error> {
        let label = value.to_str().and_then(|it| it.strip_prefix("label="));
        let by = match label {
            Some(_) => GroupBy::Label,
            None => EnumValueParser::new().parse_ref(command, arg, value)?,
        };
        let label = label.map(String::from);
        Ok(Breakdown { by, label })
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        let all = GroupBy::value_variants().iter();
        Some(Box::new(all.filter_map(GroupBy::to_possible_value)))
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    ensure!(
        args.format != Format::Folded || args.function.is_none() && args.limit.is_none(),
        "folded output lists stacks, not functions: narrow it with --focus or --min-percent"
    );
    ensure!(
        args.format != Format::Folded || !args.json,
        "--format folded cannot be combined with --json"
    );
    ensure!(
        args.by.is_none() || matches!(args.format, Format::Tree | Format::Flat | Format::Json),
        "--by makes a table of its own: leave out --format, or narrow this one with -p, -t or -C"
    );
    ensure!(
        args.depth.is_none() || args.format == Format::Callers,
        "--depth is for --format callers"
    );
    let detail = match args.by.as_ref().map(|it| it.by) {
        Some(GroupBy::Time) => Detail::Timeline,
        _ => args.format.detail(),
    };
    let profile = args.input.load_all(&args.files, detail)?;
    let mut filter = args.input.filter();
    filter.show_interpreter |= args.json || matches!(args.format, Format::Folded | Format::Json);
    let selection = Selection::new(&profile, &filter)?;
    let options = Options {
        format: args.format,
        json: args.json,
        by: args.by.as_ref().map(|it| it.by),
        by_label: args.by.and_then(|it| it.label),
        depth: args.depth.unwrap_or(1),
        function: args.function,
        min_percent: args.min_percent,
        limit: args.limit,
        style: Style::of(&io::stdout()),
        read_source: report::read_source,
        search: args.input.search()?,
        ..Options::default()
    };
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    report::write(&selection, &options, &mut out)?;
    out.flush()?;
    let lost = profile.info.losses.samples();
    if args.format == Format::Folded && lost > 0 {
        stderr::print(format!("{lost} lost samples are not among these stacks"));
    }
    Ok(ExitCode::SUCCESS)
}

fn parse_depth(text: &str) -> Result<usize, String> {
    let depth = match text {
        "all" => Some(usize::MAX),
        _ => text.parse().ok(),
    };
    (depth.filter(|&depth| depth > 0)).ok_or_else(|| "expected a number from 1, or `all`".into())
}
