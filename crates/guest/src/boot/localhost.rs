//! Lets the host reach listeners that are bound to the guest's loopback.
//!
//! A BPF program on the link looks at TCP packets from the host. When no socket is waiting for one, the program hands
//! it to the listener on that port of 127.0.0.1 or else of ::1, which accepts it like any other. Nothing is copied or
//! rewritten, no module is loaded, and nothing has to watch for new listeners.

use std::io;
use std::net::Ipv4Addr;

use aenv_api::link::AGENT_PORT;

use super::bpf::*;

/// The program, and its attachment to the link while that is wanted.
pub struct Localhost {
    program: Program,
    interface_index: u32,
    attachment: Option<Attachment>,
}

impl Localhost {
    /// Loads and attaches the program.
    pub fn expose(interface_index: u32) -> io::Result<Self> {
        let mut localhost = Self { program: Program::load(program())?, interface_index, attachment: None };
        localhost.set_exposed(true)?;
        Ok(localhost)
    }

    /// Makes no system call unless this is a change. Connections that were accepted stay open. Only exposing can fail.
    pub fn set_exposed(&mut self, exposed: bool) -> io::Result<()> {
        if !exposed {
            self.attachment = None;
        } else if self.attachment.is_none() {
            self.attachment = Some(self.program.attach(self.interface_index)?);
        }
        Ok(())
    }
}

// The kernel's helper functions.
const SK_RELEASE: i32 = 86;
const SKC_LOOKUP_TCP: i32 = 99;
const SK_ASSIGN: i32 = 124;

/// A register.
const SOCKET: u8 = 7;

const ASSIGN: Label = 10;
const RELEASE: Label = 4;
const PASS: Label = 2;

fn program() -> Vec<Instruction> {
    // Looks for a socket by the source, destination and ports that end the stack, in this network namespace.
    let look_up =
        |size| [&stack_top(2, size)[..], &[copy(1, PACKET), set(4, -1), set(5, 0), call(SKC_LOOKUP_TCP)]].concat();
    [
        &require_tcp_from_host(PASS)[..],
        &[jump(IF_EQUAL, AGENT_PORT.to_be().into(), PASS)],
        &look_up(12),
        &[jump(IF_UNEQUAL, 0, RELEASE), store(-8, word(Ipv4Addr::LOCALHOST))],
        &look_up(12),
        &[jump(IF_UNEQUAL, 0, ASSIGN)],
        // From :: to ::1.
        &[-36, -32, -28, -24, -20, -16, -12].map(|offset| store(offset, 0)),
        &[store(-8, 1_i32.to_be())],
        &look_up(36),
        &[jump(IF_EQUAL, 0, PASS)],
        // ASSIGN
        &[copy(SOCKET, RESULT), copy(1, PACKET), copy(2, SOCKET), set(3, 0), call(SK_ASSIGN), copy(RESULT, SOCKET)],
        // RELEASE
        &[copy(1, RESULT), call(SK_RELEASE)],
        // PASS
        &[set(RESULT, NEXT_FILTER), exit()],
    ]
    .concat()
}
