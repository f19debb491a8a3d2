//! Lets the host reach listeners that are bound to the guest's loopback.
//!
//! A BPF program on the link looks at TCP packets from the host. When no socket is waiting for one, the program hands
//! it to the listener on that port of 127.0.0.1 or else of ::1, which accepts it like any other. Nothing is copied or
//! rewritten, no module is loaded, and nothing has to watch for new listeners.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use aenv_api::link::{AGENT_PORT, GATEWAY_ADDRESS};

use crate::error::checked;

/// The program, and its attachment to the link while that is wanted.
pub struct Localhost {
    program: OwnedFd,
    interface_index: u32,
    attachment: Option<OwnedFd>,
}

impl Localhost {
    /// Loads and attaches the program, which needs Linux 6.6.
    pub fn expose(interface_index: u32) -> io::Result<Self> {
        const PROG_LOAD: i32 = 5;
        const SCHED_CLS: u64 = 3;
        let code = program();
        let request = [SCHED_CLS | (code.len() as u64) << 32, code.as_ptr() as u64, c"".as_ptr() as u64];
        // SAFETY: these are the type and length, the instructions, and the licence. Both pointers outlive the call.
        let mut localhost = Self { program: unsafe { bpf(PROG_LOAD, &request) }?, interface_index, attachment: None };
        localhost.set_exposed(true)?;
        Ok(localhost)
    }

    /// Makes no system call unless this is a change. Connections that were accepted stay open.
    pub fn set_exposed(&mut self, exposed: bool) -> io::Result<()> {
        const LINK_CREATE: i32 = 28;
        const TCX_INGRESS: u32 = 46;
        if !exposed {
            self.attachment = None;
        } else if self.attachment.is_none() {
            let request = [self.program.as_raw_fd().cast_unsigned(), self.interface_index, TCX_INGRESS];
            // SAFETY: the request holds no pointer.
            self.attachment = Some(unsafe { bpf(LINK_CREATE, &request) }?);
        }
        Ok(())
    }
}

/// # Safety
/// `command` must return a new descriptor, and `request` must be a valid start of its attributes.
unsafe fn bpf<T>(command: i32, request: &T) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the request, and for the result being ours to close.
    unsafe {
        let descriptor = libc::syscall(libc::SYS_bpf, command, std::ptr::from_ref(request), size_of::<T>());
        checked(descriptor).map(|()| OwnedFd::from_raw_fd(descriptor as i32))
    }
}

// Opcodes.
const SET: u8 = 0xb7;
const COPY: u8 = 0xbf;
const ADD: u8 = 0x07;
const LOAD_8: u8 = 0x71;
const LOAD_16: u8 = 0x69;
const LOAD_32: u8 = 0x61;
const STORE_32: u8 = 0x62;
const IF_EQUAL: u8 = 0x15;
const IF_UNEQUAL: u8 = 0x55;
const IF_UNEQUAL_32: u8 = 0x56;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;

// The kernel's helper functions.
const SKB_LOAD_BYTES: i32 = 26;
const SK_RELEASE: i32 = 86;
const SKC_LOOKUP_TCP: i32 = 99;
const SK_ASSIGN: i32 = 124;

// Registers. Arguments go in 1 to 5.
const RESULT: u8 = 0;
const PACKET: u8 = 6;
const SOCKET: u8 = 7;
const STACK: u8 = 10;

// Where jumps go, counted back from the end of the program.
const ASSIGN: i16 = 10;
const RELEASE: i16 = 4;
const PASS: i16 = 2;

#[repr(C)]
#[derive(Clone, Copy)]
struct Instruction {
    opcode: u8,
    registers: u8,
    offset: i16,
    value: i32,
}

fn program() -> Vec<Instruction> {
    let new =
        |opcode, to: u8, from: u8, offset, value| Instruction { opcode, registers: from << 4 | to, offset, value };
    let set = |to, value| new(SET, to, 0, 0, value);
    let copy = |to, from| new(COPY, to, from, 0, 0);
    let call = |helper| new(CALL, 0, 0, 0, helper);
    let store = |offset, value| new(STORE_32, STACK, 0, offset, value);
    let jump = |condition, value, label| new(condition, RESULT, 0, label, value);
    let pass_if =
        |load, from, offset, condition, value| [new(load, RESULT, from, offset, 0), jump(condition, value, PASS)];
    let stack_top = |to, size: i32| [copy(to, STACK), new(ADD, to, 0, 0, -size), set(to + 1, size)];
    // Looks for a socket by the source, destination and ports that end the stack, in this network namespace.
    let look_up =
        |size| [&stack_top(2, size)[..], &[copy(1, PACKET), set(4, -1), set(5, 0), call(SKC_LOOKUP_TCP)]].concat();
    let word = |address: Ipv4Addr| i32::from_ne_bytes(address.octets());

    let mut code = [
        &[copy(PACKET, 1)][..],
        &pass_if(LOAD_32, PACKET, 16, IF_UNEQUAL, (libc::ETH_P_IP as u16).to_be().into()),
        // The stack gets the IP header and the ports, which end with just what a lookup takes.
        &stack_top(3, 24),
        &[set(2, libc::ETH_HLEN), call(SKB_LOAD_BYTES), jump(IF_UNEQUAL, 0, PASS)],
        &pass_if(LOAD_16, STACK, -2, IF_EQUAL, AGENT_PORT.to_be().into()),
        &pass_if(LOAD_32, STACK, -12, IF_UNEQUAL_32, word(GATEWAY_ADDRESS)),
        &pass_if(LOAD_8, STACK, -15, IF_UNEQUAL, libc::IPPROTO_TCP),
        // Version 4, without options.
        &pass_if(LOAD_8, STACK, -24, IF_UNEQUAL, 0x45),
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
        // PASS, to whichever filter comes next.
        &[set(RESULT, -1), new(EXIT, 0, 0, 0, 0)],
    ]
    .concat();
    for (following, instruction) in (0..).zip(code.iter_mut().rev()) {
        if matches!(instruction.opcode, IF_EQUAL | IF_UNEQUAL | IF_UNEQUAL_32) {
            instruction.offset = following - instruction.offset;
        }
    }
    code
}
