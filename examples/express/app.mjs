// An Express application behind policy.toml. See docs/recipes/express.md.

import express from "express";
import { rateLimit } from "./weirgate.mjs";

const app = express();

// Behind proxies, name them, or all clients share one bucket: app.set("trust proxy", "10.0.0.0/8").
// Authenticate first, so that `describe` can give the user and the plan.
app.use(
  rateLimit({
    url: process.env.WEIRGATE_URL,
    failOpen: process.env.FAIL_OPEN === "true",
    describe: (req) => ({ user: req.user?.id, plan: req.user?.plan, costs: { tokens: 1500 } }),
  }),
);

app.get("/", (req, res) => res.send("hello\n"));

app.post("/chat", (req, res) => {
  res.locals.used = { tokens: 200 };
  res.send("a short reply\n");
});

// It holds its place for ten seconds, or until the client leaves.
app.get("/export", (req, res) => {
  res.write("a first row\n");
  const work = setTimeout(() => res.end("a last row\n"), 10_000);
  res.on("close", () => clearTimeout(work));
});

app.listen(process.env.PORT ?? 3000, "127.0.0.1");
