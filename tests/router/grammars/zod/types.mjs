// Types as people write them in Zod, each with values that it accepts.
import { z } from "zod";

const Category = z.object({
  name: z.string(),
  get children() {
    return z.array(Category);
  },
});
const Shape = z.discriminatedUnion("kind", [
  z.object({ kind: z.literal("circle"), radius: z.number().positive() }),
  z.object({ kind: z.literal("box"), width: z.number(), height: z.number().optional() }),
]);

export const types = {
  text: [z.string(), "José García", "94110", 'a "b" \\ / \n\t\u0001 🙂', "", "None", "[1]"],
  "short text": [z.string().min(2).max(5), "né", "12345"],
  email: [z.email(), "o'neil+x@mail.example.org"],
  url: [z.url(), "https://example.org:8080/a/b?c=d%20e#f"],
  uuid: [z.uuid(), "0b7f9c1e-52d3-4a6b-9c0d-1e2f3a4b5c6d"],
  date: [z.iso.date(), "2024-02-29", "1999-12-31"],
  datetime: [z.iso.datetime({ offset: true }), "2025-01-31T23:59:59.120Z", "2000-02-29T00:00:00+05:30"],
  time: [z.iso.time(), "07:30", "23:59:59.5"],
  duration: [z.iso.duration(), "P1Y2DT3.5S", "P2W"],
  hostname: [z.hostname(), "a-b.example.org"],
  ipv4: [z.ipv4(), "192.0.2.255"],
  ipv6: [z.ipv6(), "2001:db8::1", "::"],
  base64: [z.base64(), "aGk/Pw=="],
  slug: [z.string().regex(/^[a-z0-9]+(?:-[a-z0-9]+)*$/), "a-1", "10"],
  password: [z.string().min(8).regex(/^(?=.*[A-Z])(?=.*\d).+$/), "señor 2B!"],
  "no brackets": [z.string().regex(/^[^[\]]+$/), "é (a)"],
  "no NUL": [z.string().regex(/^[^\0]*$/), "a/b\nç"],
  runes: [z.string().regex(/^[\p{Script=Runic}\p{Script=Deseret}]+$/u), "ᚠᚢ", "𐐀"],
  prefixed: [z.string().startsWith("v.").endsWith("-rc"), "v.1-rc"],
  integer: [z.int(), 0, -9007199254740991],
  port: [z.int().min(1000).max(65535), 1000, 65535],
  rate: [z.number().gt(0).lte(1), 1, 0.25, 1e-7],
  step: [z.int().multipleOf(5).min(-10).max(100), -10, 95],
  flag: [z.boolean(), true, false],
  priority: [z.enum(["low", "élevée", "1"]), "élevée", "1"],
  "nullable enum": [z.enum(["a", "b"]).nullable(), "b", null],
  literals: [z.literal([1, "two", true]), 1, "two", true],
  "one or many": [z.union([z.string(), z.array(z.string())]), "[draft] a", ["a", "é"], []],
  "id or name": [z.union([z.int().min(100), z.string()]), 100, "7", "x"],
  tags: [z.array(z.string().max(9)).min(1).max(3), ["a"], ["a", "a", "ü"]],
  point: [z.tuple([z.number(), z.number()], z.string()), [1.5, -2e21], [0, 0, "origin"]],
  record: [z.record(z.string(), z.number()), {}, { é: 1, "a b": 2.5 }],
  "record by enum": [z.record(z.enum(["x", "y"]), z.int()), { y: 1, x: 2 }],
  "partial record": [z.partialRecord(z.enum(["x", "y"]), z.boolean()), { y: true }],
  "record by pattern": [z.record(z.string().regex(/^x-/), z.string()), { "x-é": "1" }],
  range: [z.object({ end_line: z.int().optional(), start_line: z.int() }), { start_line: 10, end_line: 20 }],
  loose: [z.looseObject({ name: z.string() }), { more: [1, { a: null }], name: "Zoë" }],
  catchall: [z.object({ id: z.int() }).catchall(z.boolean()), { on: true, id: 1 }],
  shape: [Shape, { radius: 2, kind: "circle" }, { kind: "box", width: 1 }],
  both: [z.intersection(z.object({ a: z.string() }), z.object({ b: z.null() })), { b: null, a: "" }],
  tree: [Category, { children: [{ name: "b", children: [] }], name: "a" }],
  json: [z.json(), { a: [1, "b", null] }, 3.5],
};
