//! Drives a shell in an 80x24 terminal on a private tmux server.

use std::process::Command;
use std::time::Duration;

use super::recording::try_poll_until;
use super::{BINARY, Scratch};

pub struct Terminal<'a>(&'a Scratch);

impl<'a> Terminal<'a> {
    /// Starts a shell and types `command`. `$S` is the path of `sysprof-rs`.
    pub fn run(scratch: &'a Scratch, command: &str) -> Self {
        let terminal = Self(scratch);
        let mut start = terminal.tmux(&["-f/dev/null", "new-session", "-d", "-x80", "-y24", "sh"]);
        start.env("S", BINARY).env("PS1", "$ ");
        super::succeed(start.env_remove("NO_COLOR"));
        terminal.press(&[command, "Enter"]);
        terminal
    }

    fn tmux(&self, arguments: &[&str]) -> Command {
        let mut command = self.0.command("tmux");
        command
            .args(["-u", "-S"])
            .arg(self.0.path("tmux"))
            .args(arguments);
        command
    }

    /// Sends key names, such as `Enter` or `C-c`, or literal text.
    pub fn press(&self, keys: &[&str]) {
        super::succeed(self.tmux(&["send-keys"]).args(keys));
    }

    /// Returns the screen contents, including colour escape sequences.
    pub fn coloured(&self) -> String {
        super::stdout(&mut self.tmux(&["capture-pane", "-p", "-e"]))
    }

    /// Waits until the screen shows `text`, and returns its contents.
    pub fn wait_for(&self, text: &str) -> String {
        let mut screen = String::new();
        let is_shown = try_poll_until(Duration::from_millis(50), || {
            screen = super::stdout(&mut self.tmux(&["capture-pane", "-p"]));
            screen.contains(text)
        });
        assert!(is_shown, "`{text}` never showed on:\n{screen}");
        screen
    }

    /// Returns whether the alternate screen is off and the cursor is visible.
    pub fn is_restored(&self) -> bool {
        let mut query = self.tmux(&["display-message", "-p", "#{alternate_on} #{cursor_flag}"]);
        super::stdout(&mut query) == "0 1\n"
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        let _ = self.tmux(&["kill-server"]).output();
    }
}
