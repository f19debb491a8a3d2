//! A node's part in checkpoints. Whoever takes the client's request has each sandbox's node do these.

use std::{sync::Arc, time::Duration};

use aenv_api::observation::Ending;
use aenv_catalog::Sealing;

use super::parts::Node;
use crate::{
    error::{Error, ErrorKind, Result},
    phases::Phases,
    sandbox::{Recall, Request},
};

impl Node {
    /// Saves a sandbox into a checkpoint that is under way, and leaves it as it is. False means that a client or its
    /// deadline has ended it meanwhile.
    pub async fn add_to_checkpoint(&self, checkpoint: &str, id: &str) -> Result<bool> {
        let Err(error) = self.ask(id, Request::Checkpoint(checkpoint.to_owned(), Phases::start())).await else {
            return Ok(true);
        };
        // A delete cuts a capture short, and goes next. This waits for it.
        let ending = self.ask(id, Request::Look).await.err().and_then(|error| Ending::from_code(error.code?));
        if ending.is_some_and(Ending::is_intended) { Ok(false) } else { Err(error) }
    }

    /// Makes a checkpoint whole, now that `count` sandboxes have been added to it.
    pub async fn seal_checkpoint(&self, checkpoint: &str, count: u32) -> Result<()> {
        let sealing = self.catalog().seal_checkpoint(checkpoint, count).await?;
        self.0.storage.blobs.note_catalog_change();
        match sealing {
            Sealing::Sealed => Ok(()),
            Sealing::NameTaken => Err(Error::conflict("another checkpoint has just taken its name; choose a new one")),
            _ => Err(Error::unavailable("it took over an hour, and was given up; select fewer sandboxes")),
        }
    }

    /// Takes the checkpoint's ID. Sandboxes that were restored from it are unaffected.
    pub async fn delete_checkpoint(&self, checkpoint: &str) -> Result<()> {
        let (node, checkpoint) = (self.clone(), checkpoint.to_owned());
        let delete = async move {
            node.0.making.templates.release(node.catalog().delete_checkpoint(&checkpoint).await?);
            Ok(())
        };
        self.0.base.background.spawn(delete).await?
    }

    /// Puts a sandbox back to its state in a checkpoint. One that was over for good must have been
    /// [revived](aenv_catalog::Catalog::revive).
    pub async fn recall(&self, checkpoint: &str, id: &str, timeout: Duration) -> Result<()> {
        let gone = || Error::new(ErrorKind::NotFound, "the checkpoint has just been deleted");
        let member = self.catalog().checkpoint_member(checkpoint, id).await?.ok_or_else(gone)?;
        let snapshot: Arc<_> = self.0.storage.blobs.find_snapshot(member.snapshot).await?;
        let recall = Recall { record: member.sandbox, snapshot, timeout };
        self.ask(id, Request::Recall(Box::new(recall), Phases::start())).await.map(drop)
    }
}
