//! The one place where an engine gets its way of saving memory.

use std::{path::Path, sync::Arc};

use aenv_store::LocalBlobs;
use aenv_vm::{Engine, Shape, Staged};

use super::{dirty_log::DirtyLog, page_scan::PageScan, saver::MemorySaver};
use crate::{
    capacity::Admission,
    error::{Error, Result},
    machine::Exports,
};

pub struct MemorySavers {
    engine: Engine,
    block: Arc<aenv_block::Client>,
    local: LocalBlobs,
    /// Absent if the machines' directories cannot hold a file of dirty pages.
    staging: Option<Arc<Admission>>,
}

impl MemorySavers {
    pub fn new(
        engine: Engine,
        block: Arc<aenv_block::Client>,
        local: LocalBlobs,
        admission: Arc<Admission>,
        machine_directories: &Path,
    ) -> Self {
        Self { engine, block, local, staging: Staged::works_in(machine_directories).then_some(admission) }
    }

    pub fn for_machine(&self, exports: &Exports, shape: Shape) -> Result<Box<dyn MemorySaver>> {
        let local = self.local.clone();
        let size = shape.memory_bytes();
        Ok(match self.engine {
            Engine::Firecracker => {
                let sink = exports.sink.ok_or_else(|| Error::internal("the machine has no sink for its memory"))?;
                Box::new(DirtyLog::new(self.block.clone(), local, self.staging.clone(), sink, size))
            }
            Engine::Qemu | Engine::Emulated => Box::new(PageScan::new(local, size)),
        })
    }
}
