//! `HOST:PORT`, as a user types it.

use std::str::FromStr;

use tonic::codegen::http::uri::Authority;

#[derive(Clone, Debug)]
pub struct Address {
    host: String,
    port: u16,
}

impl Address {
    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn port(&self) -> u16 {
        self.port
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let expected = "expected HOST:PORT, such as 127.0.0.1:7420";
        let authority: Authority = text.parse().map_err(|_| expected)?;
        match (authority.host(), authority.port_u16()) {
            (host, Some(port)) if !host.is_empty() && !text.contains('@') => {
                Ok(Self { host: host.to_owned(), port })
            }
            _ => Err(format!("{expected}, with a port up to 65535")),
        }
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_host_and_a_port_are_an_address() {
        for good in ["coordinator:7420", "127.0.0.1:0", "[::1]:7420"] {
            assert_eq!(good.parse::<Address>().unwrap().to_string(), good);
        }
        for bad in ["", "host", ":7420", "host:99999", "http://host:1", "a b:1", "me@host:1"] {
            assert!(bad.parse::<Address>().unwrap_err().contains("HOST:PORT"), "{bad}");
        }
    }
}
