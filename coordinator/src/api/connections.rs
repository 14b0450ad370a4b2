//! Limits a port's connections, so that workers and checkpoints always find file descriptors.
//!
//! A connection is a *guest* until a request on it has carried the token. Guests and trusted
//! connections each have their own limit, so no number of guests can displace a worker. At the
//! guests' limit, the oldest guest is closed to make room for a new one.

use std::collections::HashMap;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

const MAX_GUESTS: usize = 256;
/// How long a guest may go without a request, and a trusted connection without a byte sent to it.
const GUEST_TIMEOUT: Duration = Duration::from_secs(10);
const TRUSTED_TIMEOUT: Duration = Duration::from_secs(120);
/// A guest keeps its place for at least this long, to have its first request read.
const GRACE: Duration = Duration::from_millis(100);
const TIMEOUT_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct LimitedListener {
    listener: TcpListener,
    table: Arc<Mutex<Table>>,
    max_guests: usize,
    next_id: u64,
}

pub(crate) struct Connection {
    pub caller: Caller,
    stream: TcpStream,
    /// Completes when the connection is taken out of the table, and is `None` from then on.
    evicted: Option<oneshot::Receiver<()>>,
}

/// Tells the table of the requests that come on one connection.
#[derive(Clone)]
pub(crate) struct Caller {
    id: u64,
    table: Arc<Mutex<Table>>,
}

/// Ids rise, so the lowest is the oldest connection.
#[derive(Default)]
struct Table {
    guests: HashMap<u64, Entry>,
    trusted: HashMap<u64, Entry>,
    max_trusted: usize,
}

struct Entry {
    opened_at: Instant,
    active_at: Instant,
    /// A guest that has shown the token is waiting for room among the trusted.
    has_token: bool,
    _evict_on_drop: oneshot::Sender<()>,
}

impl LimitedListener {
    /// Trusted connections may take `sixteenths` of the process's descriptors, and guests one more.
    pub fn new(listener: TcpListener, sixteenths: usize) -> io::Result<Self> {
        let sixteenth = (rlimit::Resource::NOFILE.get_soft()?.min(1 << 14) as usize / 16).max(1);
        let table = Table { max_trusted: sixteenths * sixteenth, ..Table::default() };
        let max_guests = sixteenth.min(MAX_GUESTS);
        Ok(Self { listener, table: Arc::new(table.into()), max_guests, next_id: 0 })
    }

    /// Connections time out only while this is being awaited.
    pub async fn accept(&mut self) -> Connection {
        let stream = loop {
            let accepted = timeout(TIMEOUT_CHECK_INTERVAL, self.listener.accept()).await;
            lock(&self.table).close_idle();
            match accepted {
                Ok(Ok((stream, _))) => break stream,
                // If it has run out of descriptors, trying again at once would only fail again.
                Ok(Err(_)) => sleep(GRACE).await,
                Err(_) => {}
            }
        };
        while !lock(&self.table).make_room(self.max_guests) {
            sleep(GRACE / 10).await;
        }
        // An evicted connection frees its descriptor only when its own task runs.
        tokio::task::yield_now().await;

        let _ = stream.set_nodelay(true);
        self.next_id += 1;
        let ((_evict_on_drop, evicted), now) = (oneshot::channel(), Instant::now());
        let entry = Entry { opened_at: now, active_at: now, has_token: false, _evict_on_drop };
        lock(&self.table).guests.insert(self.next_id, entry);
        let caller = Caller { id: self.next_id, table: self.table.clone() };
        Connection { stream, caller, evicted: Some(evicted) }
    }
}

impl Table {
    /// Makes the oldest guest that has shown the token trusted, if the limit allows it.
    fn promote(&mut self) {
        let waiting = self.guests.iter().filter(|(_, entry)| entry.has_token).map(|(&id, _)| id);
        if let Some(id) = waiting.min().filter(|_| self.trusted.len() < self.max_trusted) {
            self.trusted.extend(self.guests.remove_entry(&id));
        }
    }

    fn close_idle(&mut self) {
        self.guests.retain(|_, entry| entry.active_at.elapsed() < GUEST_TIMEOUT);
        self.trusted.retain(|_, entry| entry.active_at.elapsed() < TRUSTED_TIMEOUT);
    }

    /// Returns whether there is room for one more guest now.
    fn make_room(&mut self, max_guests: usize) -> bool {
        // Guests that have shown the token are never evicted, so only a timeout may remove them.
        self.close_idle();
        if self.guests.len() < max_guests {
            return true;
        }
        // Guests that all keep asking must not shut out a newcomer, so age counts and not idleness.
        let is_evictable = |entry: &Entry| !entry.has_token && entry.opened_at.elapsed() >= GRACE;
        let ids = self.guests.iter().filter(|(_, entry)| is_evictable(entry)).map(|(&id, _)| id);
        ids.min().and_then(|id| self.guests.remove(&id)).is_some()
    }
}

impl Caller {
    /// To be called for each request.
    pub fn record_request(&self, has_token: bool) {
        let table = &mut *lock(&self.table);
        if let Some(guest) = table.guests.get_mut(&self.id) {
            (guest.active_at, guest.has_token) = (Instant::now(), guest.has_token || has_token);
            table.promote();
        }
    }
}

impl Connection {
    /// Fails if the connection has been evicted. Otherwise the task is woken when it is.
    fn stream(&mut self, context: &mut Context) -> io::Result<Pin<&mut TcpStream>> {
        self.evicted.take_if(|evicted| Pin::new(evicted).poll(context).is_ready());
        self.evicted.as_ref().ok_or(io::ErrorKind::ConnectionAborted)?;
        Ok(Pin::new(&mut self.stream))
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(self.stream(context)?.poll_write_vectored(context, slices));
        if let Some(entry) = lock(&self.caller.table).trusted.get_mut(&self.caller.id) {
            entry.active_at = Instant::now();
        }
        Poll::Ready(written)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let table = &mut *lock(&self.caller.table);
        table.guests.remove(&self.caller.id).or_else(|| table.trusted.remove(&self.caller.id));
        table.promote();
    }
}

fn lock(table: &Mutex<Table>) -> MutexGuard<'_, Table> {
    table.lock().expect("nothing panics while it holds the table")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_with_the_token_keeps_its_place_only_until_it_times_out() {
        for (silence, makes_way) in [(GRACE, false), (GUEST_TIMEOUT, true)] {
            let (opened_at, _evict_on_drop) = (Instant::now() - silence, oneshot::channel().0);
            let guest = Entry { opened_at, active_at: opened_at, has_token: true, _evict_on_drop };
            let mut table = Table { guests: [(0, guest)].into(), ..Table::default() };
            assert_eq!(table.make_room(1), makes_way);
        }
    }
}
