//! Machines made ahead of the requests that need them.
//!
//! Each kind of machine has a shelf, which holds as many as its recent bursts of requests have wanted. A pooled guest
//! never runs before its request, since its programs could act on the outside.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_block::ExportId;
use aenv_vm::Shape;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use uuid::Uuid;

use super::{demand::Demand, launch::Machines, open_memory::OpenMemory, process::Machine};
use crate::{background::Background, blobs::Pinned, capacity::Admission};

/// How many of the most recently wanted kinds of machine are kept in stock, beside those of paused sandboxes.
const SHELVES: usize = 8;
/// How many snapshots are remembered as started once. Many are never started again, so only a second start stocks one.
const REMEMBERED: usize = 256;
/// How long a shelf that is half full waits before it is filled, which leaves the CPUs to the guest that just woke.
const COURTESY: Duration = Duration::from_secs(1);
const IDLE_LIMIT: Duration = Duration::from_secs(600);
/// How long a machine is sure to wait for one paused sandbox. After that, a later pause may take its place.
const RESERVED_FOR: Duration = Duration::from_secs(60);
const SHRINK_EVERY: Duration = Duration::from_secs(5);

/// A kind of machine.
#[derive(Clone)]
pub enum Stock {
    /// Is of this snapshot, and has loaded it if that can be done ahead.
    Loaded(Arc<Pinned>),
    /// Waits for any snapshot of this size.
    Blank(Shape),
}

impl Stock {
    fn is_of(&self, snapshot: Uuid) -> bool {
        matches!(self, Self::Loaded(loaded) if loaded.id == snapshot)
    }
}

impl PartialEq for Stock {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Blank(one), Self::Blank(other)) => one == other,
            (_, Self::Loaded(other)) => self.is_of(other.id),
            _ => false,
        }
    }
}

/// The fewest and the most machines that a shelf aims to hold.
#[derive(Clone, Copy)]
pub struct PoolSize {
    /// With none, there is no pool.
    pub least: usize,
    pub most: usize,
}

impl PoolSize {
    fn for_demand(self, demand: &Demand) -> usize {
        if self.least == 0 { 0 } else { demand.at(Instant::now()).min(self.most).max(self.least) }
    }
}

pub struct Pool {
    machines: Arc<Machines>,
    admission: Arc<Admission>,
    background: Background,
    state: Mutex<State>,
    /// Bounds how many machines are made at a time, which leaves most CPUs to guests.
    making: Semaphore,
    open_memory: OpenMemory,
}

struct State {
    size: PoolSize,
    /// The least recently wanted first.
    shelves: VecDeque<Shelf>,
    started_once: VecDeque<Uuid>,
    /// Bounds how many paused sandboxes have a machine reserved.
    resumes: Demand,
    last_shelf_id: u64,
}

struct Shelf {
    /// Tells it from an earlier shelf of the same stock, for which machines may still be in the making.
    id: u64,
    stock: Stock,
    machines: VecDeque<Machine>,
    /// How many more are being made, or wait for their turn.
    ordered: usize,
    /// Absent if the shelf holds one machine, for one paused sandbox.
    demand: Option<Demand>,
    wanted_at: Instant,
}

impl Shelf {
    fn target(&self, size: PoolSize) -> usize {
        self.demand.as_ref().map_or(1, |demand| size.for_demand(demand))
    }

    fn is_reservation(&self) -> bool {
        self.demand.is_none()
    }

    /// Passes over any that died while they waited.
    fn take(&mut self) -> Option<Machine> {
        std::iter::from_fn(|| self.machines.pop_front()).find(|machine| !machine.has_exited())
    }
}

impl State {
    fn shelf(&mut self, stock: &Stock) -> Option<&mut Shelf> {
        self.shelves.iter_mut().find(|shelf| shelf.stock == *stock)
    }

    fn remove(&mut self, stock: &Stock) -> Option<Shelf> {
        self.shelves.remove(self.shelves.iter().position(|shelf| shelf.stock == *stock)?)
    }

    fn new_shelf(&mut self, stock: Stock) -> Shelf {
        self.last_shelf_id += 1;
        let id = self.last_shelf_id;
        Shelf { id, stock, machines: VecDeque::new(), ordered: 0, demand: None, wanted_at: Instant::now() }
    }

    /// Makes a shelf the most recently wanted one, and opens it if need be.
    fn want(&mut self, stock: Stock) -> Option<&mut Shelf> {
        if self.size.least == 0 {
            return None;
        }
        let mut shelf = self.remove(&stock).unwrap_or_else(|| self.new_shelf(stock));
        shelf.demand.get_or_insert_default();
        shelf.wanted_at = Instant::now();
        let mut others = self.shelves.iter().filter(|shelf| !shelf.is_reservation());
        if let Some(oldest) = others.next().map(|shelf| shelf.id)
            && others.count() + 1 == SHELVES
        {
            self.shelves.retain(|shelf| shelf.id != oldest);
        }
        self.shelves.push_back(shelf);
        self.shelves.back_mut()
    }

    fn take(&mut self, stock: Stock) -> Option<Machine> {
        let shelf = self.want(stock)?;
        shelf.demand.get_or_insert_default().note(Instant::now());
        shelf.take()
    }

    /// Says whether the reservations are few enough to leave room for `more`. The oldest make way if they have had their time.
    fn limit_reservations(&mut self, more: usize) -> bool {
        let reserved = self.shelves.iter().filter(|shelf| shelf.is_reservation()).count();
        let mut excess = (reserved + more).saturating_sub(self.size.for_demand(&self.resumes));
        self.shelves.retain(|shelf| {
            let makes_way = excess > 0 && shelf.is_reservation() && shelf.wanted_at.elapsed() >= RESERVED_FOR;
            excess -= usize::from(makes_way);
            !makes_way
        });
        excess == 0
    }

    fn prune(&mut self) {
        for shelf in &mut self.shelves {
            shelf.machines.retain(|machine| !machine.has_exited());
        }
    }
}

impl Pool {
    pub fn new(size: PoolSize, machines: Arc<Machines>, admission: Arc<Admission>, background: Background) -> Self {
        let state = State {
            size,
            shelves: VecDeque::new(),
            started_once: VecDeque::new(),
            resumes: Demand::default(),
            last_shelf_id: 0,
        };
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        let making = Semaphore::new(cpus.div_ceil(4));
        Self { machines, admission, background, state: Mutex::new(state), making, open_memory: OpenMemory::default() }
    }

    pub fn len(&self) -> usize {
        let mut state = self.state.lock();
        state.prune();
        state.shelves.iter().map(|shelf| shelf.machines.len()).sum()
    }

    /// Counts as demand, whether or not there is a machine. [`Self::refill`] should follow once the guest has woken.
    pub fn take(&self, stock: Stock) -> Option<Machine> {
        self.state.lock().take(stock)
    }

    /// Like [`Self::take`], but the first request for a snapshot is only remembered.
    pub fn take_if_repeated(&self, snapshot: &Arc<Pinned>) -> Option<Machine> {
        let stock = Stock::Loaded(snapshot.clone());
        let mut state = self.state.lock();
        if state.shelf(&stock).is_some() || state.started_once.contains(&snapshot.id) {
            return state.take(stock);
        }
        state.started_once.truncate(REMEMBERED - 1);
        state.started_once.push_front(snapshot.id);
        None
    }

    /// Like [`Self::take`], for a request whose demand another shelf has counted.
    pub fn borrow(&self, stock: &Stock) -> Option<Machine> {
        self.state.lock().shelf(stock)?.take()
    }

    /// The machine that was [reserved](Self::reserve) for a paused sandbox, if it is ready.
    pub fn take_reserved(&self, snapshot: &Arc<Pinned>) -> Option<Machine> {
        let mut state = self.state.lock();
        state.resumes.note(Instant::now());
        state.remove(&Stock::Loaded(snapshot.clone()))?.take()
    }

    /// Gets a machine ready for a sandbox that has just been paused, with its working set in the page cache. Only as many
    /// sandboxes get one as are usually resumed at once, so pausing many for good costs next to nothing.
    pub fn reserve(self: &Arc<Self>, snapshot: Arc<Pinned>) {
        let mut state = self.state.lock();
        let blank = Stock::Blank(snapshot.shape());
        if state.limit_reservations(1) {
            let shelf = state.new_shelf(Stock::Loaded(snapshot));
            state.shelves.push_back(shelf);
        }
        drop(state);
        self.stock(blank);
    }

    /// Keeps `file`, the memory that a guest of `snapshot` has just started on, cached for the next one.
    pub fn keep_memory(self: &Arc<Self>, snapshot: &Arc<Pinned>, file: ExportId) {
        if self.open_memory.note_start(snapshot, file) {
            let pool = self.clone();
            let snapshot = snapshot.clone();
            self.background.spawn(async move { pool.open_memory.open(&pool.machines, snapshot, file).await });
        }
    }

    /// Opens a shelf ahead of any demand, and fills it.
    pub fn stock(self: &Arc<Self>, stock: Stock) {
        self.state.lock().want(stock);
        self.refill();
    }

    /// Fills every shelf, in the background.
    pub fn refill(self: &Arc<Self>) {
        let mut state = self.state.lock();
        let size = state.size;
        // Those that were wanted last get their turns first.
        for shelf in state.shelves.iter_mut().rev() {
            let target = shelf.target(size);
            while shelf.machines.len() + shelf.ordered < target {
                let delay = if 2 * shelf.machines.len() >= target { COURTESY } else { Duration::ZERO };
                shelf.ordered += 1;
                self.background.spawn(self.clone().fill(shelf.id, delay));
            }
        }
    }

    /// Gives up the machines of a snapshot that nobody can start from any more.
    pub fn discard(&self, snapshot: Uuid) {
        self.state.lock().shelves.retain(|shelf| !shelf.stock.is_of(snapshot));
        self.open_memory.close(snapshot);
    }

    /// Gives up all machines, until some are wanted again.
    pub fn empty(&self) {
        self.state.lock().shelves.clear();
        self.open_memory.close_all();
    }

    pub fn close(&self) {
        self.state.lock().size.least = 0;
        self.empty();
    }

    /// Carries out one order.
    async fn fill(self: Arc<Self>, shelf_id: u64, delay: Duration) {
        if !delay.is_zero() {
            let _ = self.background.unless_closing(tokio::time::sleep(delay)).await;
        }
        let made = self.make(shelf_id).await;
        let mut state = self.state.lock();
        let Some(shelf) = state.shelves.iter_mut().find(|shelf| shelf.id == shelf_id) else { return };
        shelf.ordered -= 1;
        shelf.machines.extend(made);
    }

    async fn make(&self, shelf_id: u64) -> Option<Machine> {
        let _turn = self.making.acquire().await.ok()?;
        let stock = self.state.lock().shelves.iter().find(|shelf| shelf.id == shelf_id)?.stock.clone();
        let _ticket = self.admission.spare_start().filter(|_| !self.background.is_closing())?;
        let made = match &stock {
            Stock::Loaded(snapshot) => self.machines.ahead(snapshot).await,
            Stock::Blank(shape) => self.machines.blank(*shape).await,
        };
        if let Err(error) = &made {
            // Its other orders would fail too. The next request opens it again, and reports the failure if it lasts.
            self.state.lock().shelves.retain(|shelf| shelf.id != shelf_id);
            tracing::warn!("cannot make a machine ahead: {error}");
        }
        made.ok()
    }

    /// Keeps shrinking the shelves as their demand fades, and emptying those that nobody has wanted for a while.
    pub async fn expire(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SHRINK_EVERY).await;
            self.open_memory.close_unused();
            let mut state = self.state.lock();
            let size = state.size;
            state.prune();
            state.limit_reservations(0);
            state.shelves.retain_mut(|shelf| {
                shelf.machines.truncate(shelf.target(size));
                shelf.wanted_at.elapsed() < IDLE_LIMIT
            });
        }
    }
}
