/** A file's tab: a kernel of its own, which shows `wb.Workbench(file)`. */

import { registerWidgetManager } from "@jupyter-widgets/jupyterlab-manager";
import { InputDialog } from "@jupyterlab/apputils";
import { PathExt } from "@jupyterlab/coreutils";
import {
  ABCWidgetFactory,
  type DocumentRegistry,
  DocumentWidget,
  TextModelFactory,
} from "@jupyterlab/docregistry";
import { OutputAreaModel, SimplifiedOutputArea } from "@jupyterlab/outputarea";
import type { IRenderMimeRegistry } from "@jupyterlab/rendermime";

/** The kernel reads the file, so that a large model never crosses to the browser. */
export class UnreadModelFactory extends TextModelFactory {
  override get name() {
    return "workbench";
  }

  override get fileFormat() {
    return null;
  }

  override preferredLanguage() {
    return "python";
  }
}

/** JSON's strings are Python's too. */
const quoted = (text: string) => JSON.stringify(text);

// The kernel outlives a reload of the page, and so does the work in it.
const opening = (file: string) => `
import workbench as wb
try:
    bench = globals().get("bench") or wb.Workbench(${quoted(file)})
    display(bench)
except wb.WorkbenchError as error:
    print(error)
`;

class Tab extends DocumentWidget<SimplifiedOutputArea> {
  #folder = PathExt.dirname(this.context.localPath); // where the kernel starts

  constructor(context: DocumentRegistry.Context, rendermime: IRenderMimeRegistry) {
    const model = new OutputAreaModel({ trusted: true });
    super({ context, content: new SimplifiedOutputArea({ model, rendermime }) });
    this.content.addClass("wb-document");
    this.node.addEventListener("wb-saved", (event) => {
      context.model.dirty = !(event as CustomEvent<boolean>).detail;
    });
    this.#takeOverSaving();
    void this.#start();
  }

  get #file() {
    return PathExt.relative(this.#folder, this.context.localPath);
  }

  /** The browser never held the file, so whatever JupyterLab wrote for it would be empty. */
  #takeOverSaving() {
    const { context } = this;
    context.save = () => this.#execute("bench.save()");
    context.saveAs = async () => {
      const dialog = await InputDialog.getText({ title: "Save as", text: this.#file });
      if (dialog.value) await this.#execute(`bench.save(${quoted(dialog.value)})`);
      return Boolean(dialog.value);
    };
    context.revert = async () => {
      await this.#execute("bench = None");
      await this.#show();
    };
    // A checkpoint would be a copy of a whole model, or a network without its weights.
    context.createCheckpoint = async () => ({ id: "", last_modified: "" });
    context.pathChanged.connect(() => {
      if (this.#file.endsWith(".json")) void this.#execute(`bench.save(${quoted(this.#file)})`);
    });
  }

  #show() {
    return SimplifiedOutputArea.execute(
      opening(this.#file),
      this.content,
      this.context.sessionContext,
    );
  }

  async #start() {
    const { context, content } = this;
    const { sessionContext } = context;
    await sessionContext.ready;
    const manager = registerWidgetManager(context as never, content.rendermime, [].values());
    this.disposed.connect(() => manager.dispose());
    let isRestarting = false;
    sessionContext.statusChanged.connect((_, status) => {
      if (isRestarting && status === "idle") void this.#show();
      isRestarting = status.endsWith("restarting") || (isRestarting && status !== "idle");
    }, this);
    await this.#show();
  }

  async #execute(code: string) {
    const request = this.context.sessionContext.session?.kernel?.requestExecute({
      code,
      silent: true,
    });
    const reply = (await request?.done)?.content;
    if (reply?.status !== "ok")
      throw new Error(reply?.status === "error" ? reply.evalue : "The kernel is gone.");
  }
}

export class TabFactory extends ABCWidgetFactory<DocumentWidget> {
  constructor(
    readonly rendermime: IRenderMimeRegistry,
    options: DocumentRegistry.IWidgetFactoryOptions<DocumentWidget>,
  ) {
    super(options);
  }

  protected createNewWidget(context: DocumentRegistry.Context) {
    return new Tab(context, this.rendermime.clone());
  }
}
