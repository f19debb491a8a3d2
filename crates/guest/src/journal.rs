//! The latest commands and kills for memory, which the host reads into the sandbox's record.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use aenv_api::activity::{self, Command, Exit, MOST_COMMANDS, MOST_INCIDENTS, MemoryKill};
use aenv_api::agent::process::EndEvent;
use jiff::Timestamp;

use crate::error::Result;
use crate::metrics;

/// Each entry has the position of its last change.
#[derive(Default)]
pub struct Journal {
    position: Cell<u64>,
    commands: RefCell<VecDeque<(u64, Command)>>,
    kills: RefCell<Vec<(u64, MemoryKill)>>,
    is_truncated: Cell<bool>,
}

impl Journal {
    /// For a guest that has become another sandbox.
    pub fn clear(&self) {
        self.commands.take();
        self.kills.take();
        self.is_truncated.set(false);
    }

    pub fn note_start(&self, pid: u32, mut command: Command) {
        command.pid = Some(pid);
        let mut commands = self.commands.borrow_mut();
        if commands.len() == MOST_COMMANDS {
            commands.pop_front();
            self.is_truncated.set(true);
        }
        commands.push_back((self.advance(), command));
    }

    pub fn note_end(&self, pid: u32, result: &EndEvent, timed_out: bool, out_of_memory: bool) {
        let mut commands = self.commands.borrow_mut();
        let is_it = |(_, command): &&mut (u64, Command)| command.pid == Some(pid) && command.exit.is_none();
        let Some((position, command)) = commands.iter_mut().rfind(is_it) else { return };
        let mut exit = Exit::default();
        exit.code = result.signal.map_or(result.exit_code, |signal| 128 + signal);
        exit.duration_ms = Timestamp::now().duration_since(command.started_at).as_millis().try_into().unwrap_or(0);
        exit.timed_out = timed_out;
        exit.out_of_memory = out_of_memory;
        command.exit = Some(exit);
        *position = self.advance();
    }

    pub fn note_kill(&self, kill: MemoryKill) {
        let mut kills = self.kills.borrow_mut();
        if kills.len() == MOST_INCIDENTS {
            self.is_truncated.set(true);
        } else {
            kills.push((self.advance(), kill));
        }
    }

    pub fn since(&self, after: u64) -> Result<activity::Journal> {
        fn newer<'a, T: Clone + 'a>(entries: impl Iterator<Item = &'a (u64, T)>, after: u64) -> Vec<T> {
            entries.filter(|(position, _)| *position > after).map(|(_, entry)| entry.clone()).collect()
        }
        let commands = self.commands.borrow();
        let usage = metrics::measure(&Cell::default())?;
        let mut journal = activity::Journal::default();
        journal.position = self.position.get();
        journal.commands = newer(commands.iter(), after);
        journal.memory_kills = newer(self.kills.borrow().iter(), after);
        journal.is_truncated = self.is_truncated.get();
        journal.memory_bytes = usage.mem_used;
        journal.disk_bytes = usage.disk_used;
        Ok(journal)
    }

    fn advance(&self) -> u64 {
        self.position.update(|position| position + 1);
        self.position.get()
    }
}
