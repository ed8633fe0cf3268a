import {
  ILayoutRestorer,
  type JupyterFrontEnd,
  type JupyterFrontEndPlugin,
} from "@jupyterlab/application";
import { WidgetTracker } from "@jupyterlab/apputils";
import { PathExt } from "@jupyterlab/coreutils";
import type { IDocumentWidget } from "@jupyterlab/docregistry";
import { ILauncher } from "@jupyterlab/launcher";
import { IRenderMimeRegistry } from "@jupyterlab/rendermime";
import { LabIcon } from "@jupyterlab/ui-components";
import { TabFactory, UnreadModelFactory } from "./tab";

const FACTORY = "Workbench";
const NEW_NETWORK = "workbench:new";
const EMPTY_NETWORK = {
  format: "workbench-network",
  version: 1,
  inputs: [],
  layers: [],
  outputs: [],
};

const icon = new LabIcon({
  name: "workbench:network",
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" fill="#2f7ed8">
    <path d="M12 6v12" stroke="#8b919a" stroke-width="1.5"/>
    <rect x="4" y="2" width="16" height="5" rx="2.5"/>
    <rect x="4" y="9.5" width="16" height="5" rx="1" fill="#f0b35c"/>
    <rect x="4" y="17" width="16" height="5" rx="1"/>
  </svg>`,
});

const FILE_TYPES = [
  { name: "workbench-network", displayName: "Network", extensions: [".net.json"], icon },
  { name: "workbench-onnx", displayName: "ONNX model", extensions: [".onnx", ".onnxtxt"], icon },
];

async function createNetwork(app: JupyterFrontEnd, folder: string) {
  const { contents } = app.serviceManager;
  const listing: { name: string }[] = (await contents.get(folder)).content;
  const taken = new Set(listing.map(({ name }) => name));
  let name = "Untitled.net.json";
  for (let number = 1; taken.has(name); number++) name = `Untitled${number}.net.json`;
  const path = PathExt.join(folder, name);
  await contents.save(path, {
    type: "file",
    format: "text",
    content: JSON.stringify(EMPTY_NETWORK),
  });
  return app.commands.execute("docmanager:open", { path, factory: FACTORY });
}

function activate(
  app: JupyterFrontEnd,
  rendermime: IRenderMimeRegistry,
  launcher: ILauncher | null,
  restorer: ILayoutRestorer | null,
) {
  const models = new UnreadModelFactory();
  const fileTypes = FILE_TYPES.map(({ name }) => name);
  const tabs = new TabFactory(rendermime, {
    name: FACTORY,
    modelName: models.name,
    fileTypes,
    defaultFor: fileTypes,
    preferKernel: true,
    canStartKernel: true,
    autoStartDefault: true,
    shutdownOnClose: true,
  });
  for (const type of FILE_TYPES) app.docRegistry.addFileType(type);
  app.docRegistry.addModelFactory(models);
  app.docRegistry.addWidgetFactory(tabs);

  const tracker = new WidgetTracker<IDocumentWidget>({ namespace: "workbench" });
  tabs.widgetCreated.connect((_, tab) => {
    tab.title.icon = icon;
    tab.context.pathChanged.connect(() => void tracker.save(tab));
    void tracker.add(tab);
  });
  void restorer?.restore(tracker, {
    command: "docmanager:open",
    args: ({ context }) => ({ path: context.path, factory: FACTORY }),
    name: ({ context }) => context.path,
    when: app.serviceManager.ready,
  });

  app.commands.addCommand(NEW_NETWORK, {
    label: "Workbench",
    caption: "Build a neural network",
    icon,
    execute: ({ cwd }) => createNetwork(app, String(cwd ?? "")),
  });
  launcher?.add({ command: NEW_NETWORK, category: "Other", rank: 0 });
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: "nn-workbench:plugin",
  description: "Opens networks from the launcher and the file browser.",
  autoStart: true,
  requires: [IRenderMimeRegistry],
  optional: [ILauncher, ILayoutRestorer],
  activate,
};

export default plugin;
