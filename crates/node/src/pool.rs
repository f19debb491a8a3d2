//! Machines made ahead of the requests that need them.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_vm::Shape;
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use uuid::Uuid;

use crate::{Phases, machine::Machine, services::Services, snapshot::Pinned};

/// How many of the most recently wanted kinds of machine are kept in stock.
const SHELVES: usize = 6;
/// How many snapshots are remembered as started once. Many are never started again, so only a second start stocks one.
const REMEMBERED: usize = 256;
/// How long a shelf that is not empty waits before it is filled, which leaves the CPUs to the guest that just woke.
const COURTESY: Duration = Duration::from_secs(1);
const IDLE_LIMIT: Duration = Duration::from_secs(600);

/// A kind of machine.
#[derive(Clone)]
pub enum Stock {
    /// Has loaded this snapshot, and only needs resuming.
    Loaded(Arc<Pinned>),
    /// Waits for a paused sandbox of this size.
    Blank(Shape),
}

impl PartialEq for Stock {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Loaded(one), Self::Loaded(other)) => one.id == other.id,
            (Self::Blank(one), Self::Blank(other)) => one == other,
            _ => false,
        }
    }
}

pub struct Pool {
    state: Mutex<State>,
    /// Lets one machine be made at a time, which leaves the other CPUs to guests.
    making: Semaphore,
}

struct State {
    /// Machines per shelf.
    size: usize,
    /// The least recently wanted first.
    shelves: VecDeque<Shelf>,
    started_once: VecDeque<Uuid>,
}

struct Shelf {
    stock: Stock,
    machines: VecDeque<Machine>,
    wanted_at: Instant,
}

impl State {
    fn shelf(&mut self, stock: &Stock) -> Option<&mut Shelf> {
        self.shelves.iter_mut().find(|shelf| shelf.stock == *stock)
    }

    fn shelf_with_room(&mut self, stock: &Stock) -> Option<&mut Shelf> {
        let size = self.size;
        self.shelf(stock).filter(|shelf| shelf.machines.len() < size)
    }
}

impl Pool {
    pub fn new(size: usize) -> Self {
        let state = State { size, shelves: VecDeque::new(), started_once: VecDeque::new() };
        Self { state: Mutex::new(state), making: Semaphore::new(1) }
    }

    pub fn len(&self) -> usize {
        self.prune();
        self.state.lock().shelves.iter().map(|shelf| shelf.machines.len()).sum()
    }

    /// Gives up the machines that died while they waited.
    fn prune(&self) {
        for shelf in &mut self.state.lock().shelves {
            shelf.machines.retain(|machine| machine.vm.process().ended().now_or_never().is_none());
        }
    }

    pub fn take(&self, stock: &Stock) -> Option<Machine> {
        self.state.lock().shelf(stock)?.machines.pop_front()
    }

    /// Notes that a sandbox was started from `snapshot`, and stocks it if that has happened before.
    pub fn started(services: &Arc<Services>, snapshot: &Arc<Pinned>) {
        let stock = Stock::Loaded(snapshot.clone());
        let mut state = services.pool.state.lock();
        if state.shelf(&stock).is_some() || state.started_once.contains(&snapshot.id) {
            drop(state);
            return Self::stock(services, stock);
        }
        state.started_once.truncate(REMEMBERED - 1);
        state.started_once.push_front(snapshot.id);
    }

    /// Fills a shelf in the background.
    pub fn stock(services: &Arc<Services>, stock: Stock) {
        let mut state = services.pool.state.lock();
        if state.size == 0 {
            return;
        }
        let position = state.shelves.iter().position(|shelf| shelf.stock == stock);
        let machines = position.and_then(|position| state.shelves.remove(position)).map(|shelf| shelf.machines);
        let machines = machines.unwrap_or_default();
        state.shelves.push_back(Shelf { stock: stock.clone(), machines, wanted_at: Instant::now() });
        if state.shelves.len() > SHELVES {
            state.shelves.pop_front();
        }
        services.jobs.spawn(fill(services.clone(), stock));
    }

    /// Gives up the machines of a snapshot that nobody can start from any more.
    pub fn discard(&self, snapshot: Uuid) {
        self.state
            .lock()
            .shelves
            .retain(|shelf| !matches!(&shelf.stock, Stock::Loaded(loaded) if loaded.id == snapshot));
    }

    /// Gives up all machines, until some are wanted again.
    pub fn empty(&self) {
        self.state.lock().shelves.clear();
    }

    pub fn close(&self) {
        self.state.lock().size = 0;
        self.empty();
    }
}

async fn fill(services: Arc<Services>, stock: Stock) {
    let pool = &services.pool;
    let has_spare = pool.state.lock().shelf_with_room(&stock).is_some_and(|shelf| !shelf.machines.is_empty());
    if has_spare {
        services.closing.run_until_cancelled(tokio::time::sleep(COURTESY)).await;
    }
    while let Ok(_turn) = pool.making.acquire().await
        && pool.state.lock().shelf_with_room(&stock).is_some()
        && let Some(_room) = services.admission.spare_start()
    {
        let made = match &stock {
            Stock::Loaded(snapshot) => Machine::of(&services, snapshot, &Phases::start()).await,
            Stock::Blank(shape) => Machine::blank(&services, *shape).await,
        };
        match (made, pool.state.lock().shelf_with_room(&stock)) {
            (Ok(machine), Some(shelf)) => shelf.machines.push_back(machine),
            (Ok(_), None) => {}
            // The next request tries again, and reports the failure if it lasts.
            (Err(error), _) => return tracing::warn!("cannot make a machine ahead: {error:#}"),
        }
    }
}

/// Empties the shelves that nobody has wanted for a while.
pub async fn expire(services: Arc<Services>) {
    while services.closing.run_until_cancelled(tokio::time::sleep(IDLE_LIMIT / 10)).await.is_some() {
        services.pool.prune();
        services.pool.state.lock().shelves.retain(|shelf| shelf.wanted_at.elapsed() < IDLE_LIMIT);
    }
}
