const { configs } = require("@eslint/js");
const { browser, node } = require("globals");

const CONSOLE = ["net/http/console/**/*.js"];

module.exports = [
  configs.recommended,
  { rules: { eqeqeq: "error", "no-eval": "error", "no-var": "error", "prefer-const": "error" } },
  { ignores: CONSOLE, languageOptions: { globals: node } },
  { files: ["**/*.js"], ignores: CONSOLE, languageOptions: { sourceType: "commonjs" } },
  // The browser test hands functions to the page.
  { files: [...CONSOLE, "tests/system/console/**/*.js"], languageOptions: { globals: browser } },
  {
    files: CONSOLE,
    rules: {
      "no-restricted-properties": [
        "error",
        ...["innerHTML", "outerHTML", "insertAdjacentHTML", "setHTMLUnsafe", "srcdoc"].map((property) => ({
          property,
          message: "Build elements with dom.js, so that an event's content stays text.",
        })),
      ],
    },
  },
];
