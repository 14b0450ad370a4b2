//! A thread that does its tasks one after another.

use std::sync::mpsc;

use anyhow::Result;
use tokio::sync::oneshot;

/// Its queue needs no bound, because each open job and each caller has only a few tasks in it.
#[derive(Clone)]
pub struct SerialThread(mpsc::Sender<Box<dyn FnOnce() + Send>>);

impl SerialThread {
    pub fn start(name: &str) -> Result<Self> {
        let (sender, tasks) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let work = move || tasks.into_iter().for_each(|task| task());
        std::thread::Builder::new().name(name.to_owned()).spawn(work)?;
        Ok(Self(sender))
    }

    pub fn queue(&self, task: impl FnOnce() + Send + 'static) {
        self.0.send(Box::new(task)).expect("the thread lasts as long as any sender");
    }

    pub async fn run<T: Send + 'static>(
        &self,
        task: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.queue(move || drop(reply.send(task())));
        answer.await?
    }
}
