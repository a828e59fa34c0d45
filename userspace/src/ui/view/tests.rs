//! Sends keys (see `keys.rs`) to `view`, and checks the screen. `INSTA_UPDATE=always` updates the
//! snapshots.

use insta::assert_snapshot;
use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::crossterm::event::KeyCode;
use ratatui::style::Color;

use super::app::{App, Request};
use super::window::{self, UiState};
use crate::analysis::Filter;
use crate::formats::folded;
use crate::profile::{Profile, Sample};

const STACKS: &str = "\
main;load;parse;lex 200
main;load;parse;parse;alloc 100
main;load;read;ksys_read_[k];copy_to_user_[k] 100
main;render;layout;measure_[i] 150
main;render;layout;alloc 50
main;render;paint 398
main;render;paint;<b>\x1b[31m宽字 1
main;exit 1
";

/// Returns a profile with one sample per millisecond, in the order of [`STACKS`].
fn profile() -> Profile {
    let mut profile = folded::read(STACKS.as_bytes()).unwrap();
    profile.threads[0].process = crate::profile::Name::new("app");
    let repeated =
        |sample: &Sample| vec![Sample::new(sample.thread, sample.stack); sample.weight as usize];
    profile.samples = profile.samples.iter().flat_map(repeated).collect();
    for (index, sample) in (0..).zip(&mut profile.samples) {
        sample.time = index * 1000;
    }
    profile.info.duration = 1_000_000;
    profile
}

struct TestUi {
    app: App,
    terminal: Terminal<TestBackend>,
    ui_state: UiState,
    request: Option<Request>,
}

impl TestUi {
    fn new() -> Self {
        Self::with_size(profile(), 80, 24)
    }

    fn with_size(profile: Profile, columns: u16, rows: u16) -> Self {
        Self {
            app: App::new(profile, Filter::default()).unwrap(),
            terminal: Terminal::new(TestBackend::new(columns, rows)).unwrap(),
            ui_state: UiState::default(),
            request: None,
        }
    }

    fn screen(&mut self) -> String {
        let draw = |frame: &mut ratatui::Frame| window::draw(&mut self.app, &self.ui_state, frame);
        self.terminal.draw(draw).unwrap();
        self.terminal.backend().to_string()
    }

    fn press(&mut self, keys: &str) -> String {
        for key in keys.chars() {
            self.screen();
            let code = match key {
                '\n' => KeyCode::Enter,
                '\t' => KeyCode::Tab,
                '\x1b' => KeyCode::Esc,
                '\x08' => KeyCode::Backspace,
                key => KeyCode::Char(key),
            };
            self.request = self.app.press(code.into()).unwrap();
        }
        self.screen()
    }
}

#[track_caller]
fn assert_shows(screen: &str, text: &str) {
    assert!(screen.contains(text), "{text:?} is not in:\n{screen}");
}

#[test]
fn the_first_screen() {
    assert_snapshot!(TestUi::new().screen());
}

#[test]
fn a_search_selects_a_function_and_shows_its_callers() {
    assert_snapshot!(TestUi::new().press("/ALLO\n"));
}

#[test]
fn own_functions_and_stretches_of_time_are_a_key_away() {
    let mut ui = TestUi::new();
    let own = ui.press("m");
    assert!(
        own.contains("Own functions") && !own.contains("copy_to_user"),
        "{own}"
    );
    assert_shows(&ui.press("b"), "copy_to_user");
    assert_shows(&ui.press("pppp"), "0.05 s  0.10 s");
}

#[test]
fn the_flame_graph() {
    assert_snapshot!(TestUi::new().press("f"));
}

#[test]
fn the_flame_graph_zoomed() {
    assert_snapshot!(TestUi::new().press("fjjjl\n"));
}

#[test]
fn a_time_range() {
    assert_snapshot!(TestUi::new().press("t jj\n"));
}

#[test]
fn the_help() {
    assert_snapshot!(TestUi::new().press("?"));
}

#[test]
fn sorting_cycles_and_keeps_the_selection() {
    let mut ui = TestUi::new();
    let by_self = ui.press("j");
    for heading in ["↓Total", "↓Functions"] {
        let screen = ui.press("s");
        assert_shows(&screen, heading);
        assert_shows(&screen, "self 39.8%: paint");
    }
    ui.press("sg");
    assert_eq!(ui.press("j"), by_self);
}

#[test]
fn back_retraces_every_step() {
    let mut ui = TestUi::new();
    let mut screens = vec![ui.screen()];
    for keys in ["/lex\n", "t jj\n"] {
        screens.push(ui.press(keys));
    }
    screens.push(ui.press("\t\t"));
    assert!(ui.press("\n").contains("▾ parse"));
    assert_eq!(ui.press("b"), screens[3]);
    assert_eq!(ui.press("b"), screens[1]);
    assert_eq!(ui.press("b"), screens[0]);
}

#[test]
fn a_box_too_narrow_to_see_is_zoomed_in_on() {
    assert_shows(&TestUi::new().press("/exit\nf"), "▏exit  ");
}

#[test]
fn minor_callees_share_a_row_until_expanded() {
    let profile = folded::read(&b"main;hot 96\nmain;a 2\nmain;b 2\n"[..]).unwrap();
    let mut ui = TestUi::with_size(profile, 80, 24);
    assert!(ui.press("\tG").contains("4.0%    ▸ … 2 more"));
    assert!(ui.press("\nj").contains("self 2.0%: b"));
}

#[test]
fn pagers_open_and_close() {
    let mut ui = TestUi::new();
    let panes = ui.press("j");
    for (keys, text) in [
        ("p", "Process"),
        ("p", "Thread"),
        ("bd", "holds no addresses"),
        ("L", "holds no lines"),
        ("bW", "holds no waits"),
    ] {
        assert_shows(&ui.press(keys), text);
    }
    assert_eq!(ui.press("jk"), panes);
}

#[test]
fn the_tree_of_all_callers() {
    assert_snapshot!(TestUi::new().press("/alloc\nc"));
}

#[test]
fn the_detail_line_shows_a_long_name_in_full() {
    let name = format!("app::Map<{}>::find(End)", "Key, ".repeat(30));
    let profile = folded::read(format!("main;{name} 1").as_bytes()).unwrap();
    let screen = TestUi::with_size(profile, 80, 24).press("j");
    assert_shows(&screen, " app::Map::find ");
    assert_shows(&screen, ">::find(End)");
}

#[test]
fn a_wait_fills_the_strip_for_as_long_as_it_lasts() {
    let mut profile = profile();
    profile.info.events[0] = crate::profile::EventKind::interval("off-cpu");
    profile.samples.truncate(1);
    profile.samples[0].weight = 500_000;
    let screen = TestUi::with_size(profile, 80, 24).screen();
    assert_shows(&screen, &format!("0 {}  ", "█".repeat(34)));
}

#[test]
fn control_characters_in_names_are_escaped() {
    let screen = TestUi::new().press("/<b>\n");
    assert_shows(&screen, r"<b>\x1b[31m宽");
    assert!(!screen.contains('\x1b'), "{screen}");
}

#[test]
fn colour_is_used_only_when_allowed() {
    for (colour, keys) in [(false, ""), (false, "f"), (true, ""), (true, "f")] {
        let mut ui = TestUi::new();
        ui.ui_state.colour = colour;
        ui.press(keys);
        let mut cells = ui.terminal.backend().buffer().content.iter();
        assert_eq!(
            cells.any(|c| (c.fg, c.bg) != (Color::Reset, Color::Reset)),
            colour
        );
    }
}

#[test]
fn saving_over_a_file_asks_first() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let keys = format!("w{}\n", file.path().display());
    let mut ui = TestUi::new();
    assert!(ui.press(&keys).contains("Replace"));
    ui.press("n");
    assert_eq!(ui.request, None);
    ui.press(&(keys + "y"));
    assert_eq!(ui.request, Some(Request::Save(file.path().into())));
}

#[test]
fn no_keys_panic_at_any_size() {
    let keys: Vec<char> = "jjkkhhllgG\t\t\n\n  b\x08\x1b/sfftae?icdLpW"
        .chars()
        .collect();
    for seed in 0..60 {
        let mut random = crate::testing::random(seed);
        let mut profile = profile();
        profile
            .samples
            .truncate([0, 1, 1000, 1000][seed as usize % 4]);
        let mut ui = TestUi::with_size(profile, 80, 24);
        for _ in 0..10 {
            let typed: String = (0..12).map(|_| keys[random.usize(..keys.len())]).collect();
            let screen = ui.press(&typed);
            assert!(!screen.contains('\x1b'), "seed {seed}");
            (ui.terminal.backend_mut()).resize(random.u16(1..140), random.u16(1..40));
        }
    }
}
