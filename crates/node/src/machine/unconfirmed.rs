//! The commands that have been passed to an agent, and that its journal has not shown yet. If the guest dies now, these are
//! all that is known of the command that killed it.

use std::collections::VecDeque;

use aenv_api::activity::Command;
use jiff::Timestamp;
use parking_lot::Mutex;

const MOST: usize = 64;

/// Each has the ID of its call, if its client gave one.
#[derive(Default)]
pub struct Unconfirmed(Mutex<VecDeque<(Option<String>, Command)>>);

impl Unconfirmed {
    /// A call that is repeated counts once.
    pub fn add(&self, call_id: Option<String>, command: Command) {
        let mut sent = self.0.lock();
        if call_id.is_some() && sent.iter().any(|(known, _)| *known == call_id) {
            return;
        }
        if sent.len() == MOST {
            sent.pop_front();
        }
        sent.push_back((call_id, command));
    }

    /// A journal that was asked for at `asked_at` has those from before then, unless the agent refused them.
    pub fn confirm(&self, asked_at: Timestamp, journal: &[Command]) {
        let is_shown = |sent: &Command| journal.iter().any(|shown| shown.argv == sent.argv);
        self.0.lock().retain(|(_, sent)| sent.started_at >= asked_at && !is_shown(sent));
    }

    pub fn take(&self) -> Vec<Command> {
        std::mem::take(&mut *self.0.lock()).into_iter().map(|(_, command)| command).collect()
    }
}
