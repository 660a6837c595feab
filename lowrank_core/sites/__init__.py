"""Sites: separate jobs that train one model. docs/sites.md has the protocol."""
