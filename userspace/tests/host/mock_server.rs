//! A mock HTTP server on the loopback interface. It hands each request to the test to answer.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver};

use crate::support::TIMEOUT;

pub struct Request {
    /// Request line and headers, lowercased.
    pub head: String,
    pub body: Vec<u8>,
    pub stream: TcpStream,
}

impl Request {
    fn read(stream: TcpStream) -> Option<Self> {
        let mut input = BufReader::new(&stream);
        let lines = input.by_ref().lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let head = head.join("\n").to_lowercase();
        let length = head
            .lines()
            .find_map(|it| it.strip_prefix("content-length: "));
        let mut body = vec![0; length.unwrap_or("0").parse().ok()?];
        input.read_exact(&mut body).ok()?;
        Some(Self { head, body, stream })
    }

    /// Responds with `status`, which may include further header lines. Returns the request body.
    pub fn answer(mut self, status: &str, text: &str) -> Vec<u8> {
        let length = text.len();
        let _ = write!(
            self.stream,
            "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{text}"
        );
        self.body
    }

    pub fn accept(self) -> Vec<u8> {
        self.answer("200 OK", "")
    }
}

pub struct Server {
    pub url: String,
    pub requests: Receiver<Request>,
}

impl Server {
    /// Starts a server that queues the requests whose head contains `marker`. Others get a 404.
    pub fn start(marker: &'static str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (sender, requests) = mpsc::channel();
        std::thread::spawn(move || {
            for mut request in listener.incoming().flatten().filter_map(Request::read) {
                if !request.head.contains(marker) {
                    let _ = request.stream.write_all(b"HTTP/1.0 404 Not Found\r\n\r\n");
                } else if sender.send(request).is_err() {
                    return;
                }
            }
        });
        Self { url, requests }
    }

    pub fn next(&self) -> Request {
        self.requests.recv_timeout(TIMEOUT).expect("a request")
    }
}
