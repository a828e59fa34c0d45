//! Enters raw mode and the alternate screen. Restores the terminal on drop, panic or signal.

use std::io::{self, IsTerminal, Stdout};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyEventKind, KeyModifiers};
use ratatui::crossterm::terminal::{self, EnterAlternateScreen, LeaveAlternateScreen};
use ratatui::crossterm::{cursor, execute};
use ratatui::{Frame, Terminal};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

static IN_RAW_MODE: AtomicBool = AtomicBool::new(false);

pub struct Screen(Terminal<CrosstermBackend<Stdout>>);

impl Screen {
    /// Checks that [`Self::open`] has a usable terminal, so that callers can fail before slow work.
    pub fn check() -> Result<()> {
        let dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        ensure!(
            io::stdout().is_terminal() && !dumb,
            "this needs a terminal; `sysprof-rs report` prints a profile as text"
        );
        Ok(())
    }

    /// Takes over the terminal. Termination signals will restore it before their default action.
    pub fn open() -> Result<Self> {
        Self::check()?;
        let report_panic = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            restore();
            report_panic(panic);
        }));
        // Handle signals on a separate thread, because reading a hung-up terminal never returns.
        let mut signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
        std::thread::spawn(move || {
            for signal in &mut signals {
                let _no_more_drawing = io::stdout().lock();
                restore();
                let _ = emulate_default_handler(signal);
            }
        });
        let screen = Self(Terminal::new(CrosstermBackend::new(io::stdout()))?);
        enter_raw_mode().context("cannot take over the terminal")?;
        Ok(screen)
    }

    pub fn draw(&mut self, render: impl FnOnce(&mut Frame)) -> Result<()> {
        let _whole_frame = io::stdout().lock();
        self.0.draw(render)?;
        Ok(())
    }

    /// Returns the next key, or `None` on timeout or if the screen must be redrawn.
    pub fn key(&mut self, timeout: Duration) -> Result<Option<KeyEvent>> {
        if !event::poll(timeout)? {
            return Ok(None);
        }
        let Event::Key(key) = event::read()? else {
            return Ok(None);
        };
        match (key.modifiers, key.code) {
            (KeyModifiers::CONTROL, KeyCode::Char('z')) => {
                restore();
                emulate_default_handler(SIGTSTP)?;
                enter_raw_mode()?;
            }
            (KeyModifiers::CONTROL, KeyCode::Char('l')) => {}
            _ => return Ok((key.kind != KeyEventKind::Release).then_some(key)),
        }
        let size = self.0.size()?;
        self.0.resize(size.into())?;
        Ok(None)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        restore();
    }
}

fn enter_raw_mode() -> io::Result<()> {
    IN_RAW_MODE.store(true, Ordering::SeqCst);
    terminal::enable_raw_mode()?;
    execute!(io::stdout(), EnterAlternateScreen)
}

fn restore() {
    if IN_RAW_MODE.swap(false, Ordering::SeqCst) {
        // Errors are ignored, since there is nowhere left to report them.
        let _ = terminal::disable_raw_mode();
        let _ = execute!(io::stdout(), LeaveAlternateScreen, cursor::Show);
    }
}
